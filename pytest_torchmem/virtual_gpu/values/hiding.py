"""Keeps our work on the CPU out of every figure."""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.tracer import Tracer, untraced
from pytest_torchmem.torch_compat.cuda_kernels import with_plain_operators

_Result = TypeVar("_Result")
_hiding: set[int] = set()
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))


def without_line_tracer(function: Callable[..., _Result], *arguments: object) -> _Result:
    """The recorder's tracer would double the time of a measured step, and learn nothing here."""
    is_traced = isinstance(getattr(sys.gettrace(), "__self__", None), Tracer)
    if not is_traced or sys.version_info < (3, 11):
        return untraced(function, *arguments)
    # From Python 3.12 on, `untraced` rewrites the bytecode of every running function, twice.
    thread = ctypes.c_void_p(_thread_state())
    ctypes.pythonapi.PyThreadState_EnterTracing(thread)
    try:
        return function(*arguments)
    finally:
        ctypes.pythonapi.PyThreadState_LeaveTracing(thread)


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
