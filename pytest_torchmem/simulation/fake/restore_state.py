"""Undoes what a run on fake tensors does to the user's objects, caches and random generators."""

import functools
import gc
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.source_files import is_standard_library
from pytest_torchmem.torch_compat.modes import FakeTensorMode, belongs_to

_MEMOIZED = type(functools.cache(len))
_WITHOUT_TENSORS = {"sympy", "pytest_torchmem"}


@contextmanager
def restoring(root: object) -> Iterator[None]:
    """Puts back every attribute and item under ``root``, so that no cache keeps a fake tensor."""
    snapshots = list(_containers(root))
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
        for container, before in snapshots:
            now = _contents(container)
            if len(now) != len(before) or not all(map(is_, now, before)):
                _refill(container, before)


def clear_leaked_fakes(mode: FakeTensorMode) -> None:
    """Empties each ``functools`` cache with a fake tensor, which would break a later real run."""
    for memoized in [value for value in gc.get_objects() if type(value) is _MEMOIZED]:
        package = str(getattr(memoized, "__module__", "")).partition(".")[0]
        if (
            package in _WITHOUT_TENSORS
            or _is_standard(package)
            or not memoized.cache_info().currsize
        ):
            continue
        if any(belongs_to(tensor, mode) for tensor in tensors_in(gc.get_referents(memoized))):
            memoized.cache_clear()


def holds_state(value: object) -> bool:
    """Whether this object may hold a model's state, unlike a logger, a lock or an FX graph."""
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, nn.Module | SimpleNamespace) or not (
        isinstance(value, type | torch.Tensor) or package == "torch" or _is_standard(package)
    )


def _is_standard(package: str) -> bool:
    """A user's own package may have a name such as ``code`` or ``trace``."""
    if package not in sys.stdlib_module_names:
        return False
    filename = getattr(sys.modules.get(package), "__file__", None)
    return filename is None or is_standard_library(filename)


def _containers(root: object) -> Iterator[tuple[Any, list[Any]]]:
    seen: dict[int, object] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if type(value) in (str, int, float) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, tuple):
            waiting += value
        elif isinstance(value, dict | list | set | deque):
            contents = _contents(value)
            yield value, contents
            waiting += contents
        if holds_state(value) and hasattr(value, "__dict__"):
            waiting.append(vars(value))


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
