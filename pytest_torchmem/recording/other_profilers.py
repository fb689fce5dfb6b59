"""Keeps the process alive when another profiler starts where the tracer cannot prevent it.

Each thread has a profiler, but Kineto has one trace for them all. Preparing a profiler replaces
it, and stopping one with no trace crashes. So whoever has lost the trace gets an empty one first.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.autograd.profiler as python_profiler

from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.autograd import in_backward

_NAMES = (profiler.PREPARE, profiler.ENABLE, profiler.DISABLE)


class OtherProfilers:
    """Stands between ``torch.profiler`` and C++, for as long as one of ours may be in its way."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._originals: dict[str, Callable[..., Any]] = {}
        self._trace_owner: int | None = None
        self._ours: int | None = None
        self._theirs: set[int] = set()
        self._will_revive = False
        self.interrupted = False
        """Whether another thread has started a profiler since ours started."""

    @contextmanager
    def starting_ours(self) -> Iterator[None]:
        with self._lock:
            yield
            self._ours = self._trace_owner = threading.get_ident()
            self.interrupted = False
            self._update_wrappers()

    @contextmanager
    def stopping_ours(self) -> Iterator[None]:
        with self._lock:
            self._own_the_trace()
            yield
            self._trace_owner = None
            # Autograd restores the thread's state after each node, and our profiler with it.
            self._will_revive = in_backward()
            if not self._will_revive:
                self._ours = None
            self._update_wrappers()

    def stop_revived(self) -> None:
        """Call this after a backward pass in which our profiler may have been stopped."""
        with self._lock:
            is_ours = self._ours == threading.get_ident() and self._ours not in self._theirs
            if self._will_revive and is_ours:
                profiler.stop_revived()
                self._trace_owner = None
                if not in_backward():
                    self._ours, self._will_revive = None, False
                    self._update_wrappers()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _own_the_trace(self) -> None:
        if self._trace_owner != threading.get_ident():
            profiler.open_trace()
            self._trace_owner = threading.get_ident()

    def _call(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        with self._lock:
            if name == profiler.PREPARE:
                self.stop_revived()
            elif thread in self._theirs:
                self._own_the_trace()
            try:
                result = original(*args, **kwargs)
                # Only now, since torch 2.9 refuses to replace another thread's trace.
                if name == profiler.PREPARE:
                    self._theirs.add(thread)
                    self._trace_owner = thread
                    self.interrupted |= self._ours not in (None, thread)
                return result
            finally:
                if name == profiler.DISABLE:
                    self._theirs.discard(thread)
                    self._trace_owner = None
                self._update_wrappers()

    def _update_wrappers(self) -> None:
        if self._ours is None and not self._theirs:
            vars(python_profiler).update(self._originals)
            self._originals = {}
        elif not self._originals:
            self._originals = {name: getattr(python_profiler, name) for name in _NAMES}
            for name, original in self._originals.items():
                setattr(python_profiler, name, partial(self._call, name, original))
