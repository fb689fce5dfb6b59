"""What ``torchmem run`` needs to follow a whole program, and to replay its allocations."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])
_memory: Any = torch.cuda.memory
_record_history = _memory._record_memory_history


def raw_allocate(size: int, stream: int) -> int:
    return int(_C._cuda_cudaCachingAllocator_raw_alloc(size, stream))


def raw_free(address: int) -> None:
    _C._cuda_cudaCachingAllocator_raw_delete(address)


def take_over_history() -> None:
    """Records the allocator's history from when CUDA starts. The program cannot switch it off."""
    _memory._record_memory_history = lambda *args, **kwargs: None
    torch.cuda._lazy_call(_start_history)  # type: ignore[no-untyped-call]


def _start_history() -> None:
    _record_history("all", context=None, stacks="python", max_entries=sys.maxsize)


def stop_history() -> None:
    _record_history(None)


def take_snapshot() -> Mapping[str, Any]:
    """With the history since the last one."""
    snapshot: Mapping[str, Any] = _memory._snapshot()
    stop_history()
    _start_history()
    return snapshot


def bytes_allocated() -> int:
    """On the current device. Many times faster than ``torch.cuda.memory_allocated``."""
    return int(_C._cuda_memoryStats(_C._cuda_getDevice())["allocated_bytes"]["all"]["current"])


def current_stream_handle() -> int:
    return int(_C._cuda_getCurrentRawStream(_C._cuda_getDevice()))


def cublas_workspace_size() -> int | None:
    """``None`` on a torch that does not say."""
    size = getattr(_C, "_cuda_getCublasWorkspaceSize", None)
    return size and int(size())


def outside_dynamo(function: _Function) -> _Function:
    """Compiled code calls the function, and does not trace it. Dynamo is imported on first call."""
    disable: Any = vars(torch)["_disable_dynamo"]
    wrapped: _Function = disable(function)
    return wrapped
