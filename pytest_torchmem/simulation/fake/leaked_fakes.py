"""Finds fake tensors that user code has cached, and that would break a later real run."""

import functools
import gc
import sys
from collections.abc import Sized

import torch

from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.torch_compat.modes import FakeTensorMode, belongs_to

_MEMOIZED = type(functools.cache(len))
_WITHOUT_TENSORS = {*sys.stdlib_module_names, "sympy", "pytest_torchmem"}


def remove_leaked_fakes(made: Sized, mode: FakeTensorMode) -> bool:
    """Empties the caches that hold fake tensors, and returns whether none is left.

    ``made`` holds weakly what the run has allocated. Searching is slow, so it is the last resort.
    """
    torch.clear_autocast_cache()
    if made:
        clear_caches(mode)
        gc.collect()
    return not made


def clear_caches(mode: FakeTensorMode) -> None:
    for memoized in [value for value in gc.get_objects() if type(value) is _MEMOIZED]:
        package = str(getattr(memoized, "__module__", "")).partition(".")[0]
        if package in _WITHOUT_TENSORS or not memoized.cache_info().currsize:
            continue
        if any(belongs_to(tensor, mode) for tensor in tensors_in(gc.get_referents(memoized))):
            memoized.cache_clear()
