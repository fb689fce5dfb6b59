"""Keeps our work on the CPU out of every figure."""

import threading
from collections.abc import Callable
from typing import TypeVar

from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.torch_compat.cuda_kernels import with_plain_operators

_Result = TypeVar("_Result")
_hiding: set[int] = set()


def hidden(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls a function that runs CPU operators. It must not allocate on the GPU."""
    if (thread := threading.get_ident()) in _hiding:
        return function(*arguments)
    _hiding.add(thread)
    try:
        with PROFILER.excluded():
            return with_plain_operators(function, *arguments)
    finally:
        _hiding.discard(thread)
