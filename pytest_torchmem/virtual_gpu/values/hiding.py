"""Keeps our work on the CPU out of every figure."""

from collections.abc import Callable
from typing import TypeVar

from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.torch_compat.cuda_kernels import plain_operators

_Result = TypeVar("_Result")


def hidden(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls a function that runs CPU operators. It must not run any on CUDA."""
    with PROFILER.excluded(), plain_operators():
        return untraced(function, *arguments)
