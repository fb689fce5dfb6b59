"""Questions about a running frame: is it user code, and is it inside an operator?"""

import sys
from types import FrameType

from pytest_torchmem.events import SourceLine
from pytest_torchmem.recording.tracing.tracer import running_frames
from pytest_torchmem.source_files import is_installed, is_standard_library
from pytest_torchmem.torch_compat.autograd import in_backward, saved_tensor_hooks_active
from pytest_torchmem.torch_compat.traced_functions import PLAIN_CALLERS, RECORD_RANGE

_NEVER_USER_CODE = {"torch", "pytest_torchmem"}
_TORCH_GLOBALS = {"torch", "nn", "Tensor"}
_PLAIN_DUNDERS = {"__call__", "__enter__", "__exit__", "__init__", "__iter__", "__next__"}


def module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_user_code(frame: FrameType) -> bool:
    """Whether this frame's lines are worth naming.

    An installed library counts only where it uses torch, so that a model from transformers is
    explained by its own lines while the lines of sympy or a tokenizer are not traced.
    """
    filename = frame.f_code.co_filename
    package = module_name(frame).partition(".")[0]
    # A named tuple's constructor is generated code, and our own events are such tuples.
    is_named_tuple = filename == "<string>" and package.startswith("namedtuple_")
    if package in _NEVER_USER_CODE or is_named_tuple:
        return False
    if is_installed(filename):
        return not _TORCH_GLOBALS.isdisjoint(frame.f_globals)
    return not (is_standard_library(filename) or filename.startswith("<eval_with_key>"))


def running_line() -> SourceLine | None:
    """The innermost line of user code on this thread."""
    frame = next(filter(is_user_code, running_frames(sys._getframe(1))), None)
    return SourceLine(frame.f_code.co_filename, frame.f_lineno) if frame else None


def called_by_autograd(frame: FrameType) -> bool:
    """Whether this is a hook. The engine is C++, so a hook's caller is what called the engine."""
    return frame.f_back is not None and module_name(frame.f_back) == "torch.autograd.graph"


def outside_operators(frame: FrameType | None) -> bool:
    """Whether it is certain that no operator is running beneath this frame.

    An operator writes its end time into the profiler session in which it began. If the profiler was
    restarted meanwhile, that is a write to freed memory, so the answer is no unless we are sure.
    """
    if in_backward() or saved_tensor_hooks_active():
        return False
    for caller in running_frames(frame):
        module, code = module_name(caller), caller.f_code
        if module.startswith("torch.") and not module.startswith(PLAIN_CALLERS):
            return False
        # Such as __torch_dispatch__ and __del__, which C++ calls with no torch frame between.
        is_callback = code.co_name.startswith("__") and code.co_name.endswith("__")
        if is_callback and code.co_name not in _PLAIN_DUNDERS:
            return False
        if RECORD_RANGE in code.co_names:
            return False
    return True
