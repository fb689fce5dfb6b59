"""The snapshots and the history of CUDA's caching allocator."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

snapshot: Callable[[], Mapping[str, Any]] = torch.cuda.memory._snapshot
call_on_init: Callable[[Callable[[], None]], None] = torch.cuda._lazy_call


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def is_recording_history() -> bool:
    return torch._C._cuda_isHistoryEnabled()


def record_history(enabled: bool) -> None:
    """Without stack traces. Switching the history off clears it."""
    torch.cuda.memory._record_memory_history(
        "all" if enabled else None, context=None, stacks="python", max_entries=sys.maxsize
    )
