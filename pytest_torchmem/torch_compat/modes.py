"""Dispatch modes and fake tensors, and ways to keep modes and compilers away from our own work."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar
from unittest.mock import patch

import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Guard: TypeAlias = Callable[[], AbstractContextManager[object]]

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
DispatchMode = _python_dispatch.TorchDispatchMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

without_torch_function: _Guard = _C.DisableTorchFunction
without_functorch: _Guard = _C._DisableFuncTorch
without_dispatch_modes: _Guard = _python_dispatch._disable_current_modes
without_fake_mode: _Guard = fake_tensor.unset_fake_temporarily


def without_autocast() -> AbstractContextManager[object]:
    """Unlike ``autocast(enabled=False)``, this leaves the cache of cast weights alone."""
    keys = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
    guard: AbstractContextManager[object] = _C._ExcludeDispatchKeyGuard(keys)
    return guard


def never_compile(function: _Function) -> _Function:
    """Keeps Dynamo off a callback, and off all that it calls, when it runs inside compiled code."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def fake_mode_is_on() -> bool:
    """torch switches it off where it needs real tensors."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def device_of(tensor: torch.Tensor) -> torch.device:
    """A fake tensor's own ``device`` is slow, since it goes through every dispatch mode."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def belongs_to(tensor: torch.Tensor, mode: FakeTensorMode) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.fake_mode is mode


@contextmanager
def lifting_on_the_cpu() -> Iterator[None]:
    """Otherwise ``torch.tensor(..., device="cuda")`` would touch a real GPU, if there is one."""
    before = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        _C._set_only_lift_cpu_tensors(before)


def guard_data_pointers(mode: FakeTensorMode) -> None:
    """C++ code that asks where a fake tensor's data is then raises, and does not write to null."""
    mode._allow_unsafe_data_ptr_access = False


def quiet_fake_tensors() -> AbstractContextManager[object]:
    """Fake tensors log a traceback for each error, besides raising it."""
    return patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True)
