"""Supplies the convolutions that ``torch.jit.optimize_for_inference`` hides from the profiler."""

from types import FrameType

import torch

from pytest_torchmem.events import Arguments, Emit, End, Operator
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.frame_locals import call_arguments, first_argument
from pytest_torchmem.recording.tracking.containers import as_shapes
from pytest_torchmem.torch_compat import torchscript


def emit_hidden_convolutions(emit: Emit, frame: FrameType) -> None:
    """For the call of any module."""
    module = first_argument(frame)
    if not (isinstance(module, torch.jit.ScriptModule) and torchscript.hides_convolutions(module)):
        return
    (_, *args), kwargs = call_arguments(frame)
    try:
        with PROFILER.excluded():
            calls = torchscript.hidden_convolutions(module, args, kwargs)
    except Exception:
        emit(Operator(torchscript.HIDDEN_CONVOLUTION), End())  # With no rule, it is `uncounted`.
        return
    for call in calls:
        shapes = Arguments(as_shapes(call), needs_output=False)
        emit(Operator("aten::convolution", arguments=shapes), End())
