"""Switches the tracer off for work that it would slow down by seconds, and learn nothing from."""

from collections.abc import Callable
from functools import partial

from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.torch_compat.whole_program import SHARDING_PROPAGATION, SLOW_IN_PYTHON
from pytest_torchmem.virtual_gpu.wrapping import wrap_after_import


def install() -> None:
    for module, function in SLOW_IN_PYTHON:
        wrap_after_import(module, function, _call_untraced)
    wrap_after_import(*SHARDING_PROPAGATION, _call_unrecorded)


def _call_unrecorded(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Its operators run on fake tensors, and must not count as the program's."""
    with PROFILER.excluded():
        return _call_untraced(function, *args, **kwargs)


def _call_untraced(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return untraced(partial(function, *args, **kwargs))
