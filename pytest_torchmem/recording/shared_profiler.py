"""torch's one profiler, shared by all the recorders that are running."""

import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording import process_memory
from pytest_torchmem.recording.devices.supported import DEVICE_TYPES
from pytest_torchmem.recording.garbage_collection import pause_gc
from pytest_torchmem.recording.other_profilers import OtherProfilers
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.profiler import ProfilerResults

ONE_PROFILER = (
    "torch allows one profiler at a time, and measuring needs it: "
    "move torch.profiler away from the measured block."
)
EXCLUDED = "torchmem excluded"


class Subscriber(Protocol):
    """A recorder that gets each chunk of the profiler's results."""

    wants_times: bool
    wants_shapes: bool

    def read(self, results: ProfilerResults) -> None: ...


class SharedProfiler:
    """Stops and restarts the profiler to hand out its results in chunks, which bounds memory.

    `join`, `flush` and `leave` end a chunk, so no operator may be running: see `outside_operators`.
    """

    def __init__(self) -> None:
        self._subscribers: Sequence[Subscriber] = ()
        self._thread: int | None = None
        self._log_level = self._own_growth = self.polls_in_chunk = 0
        self.records_shapes = False
        self.devices = {name: device_type() for name, device_type in DEVICE_TYPES.items()}
        self.others = OtherProfilers()
        self.error: MeasurementError | None = None
        """Why the last chunk cannot be read. It is kept, so that the next still starts."""

    @property
    def in_use(self) -> bool:
        return bool(self._subscribers)

    def join(self, subscriber: Subscriber) -> None:
        if self._thread not in (None, threading.get_ident()):
            raise MeasurementError(
                "another thread is being measured, and only one can be. Measure them in turn."
            )
        self.others.stop_revived()
        if self._thread is None and profiler.is_in_use():
            raise MeasurementError(ONE_PROFILER)
        self._next_chunk([*self._subscribers, subscriber])

    def flush(self) -> None:
        """Hands the subscribers all that has happened so far."""
        self._next_chunk(self._subscribers)

    def set_shapes(self, subscriber: Subscriber, *, wanted: bool) -> None:
        subscriber.wants_shapes = wanted
        if self.records_shapes != any(one.wants_shapes for one in self._subscribers):
            self.flush()

    def leave(self, subscriber: Subscriber) -> None:
        self._next_chunk([other for other in self._subscribers if other is not subscriber])

    def drop(self, subscriber: Subscriber) -> None:
        """Like `leave`, without reading the last chunk."""
        if subscriber in self._subscribers:
            self._subscribers = [other for other in self._subscribers if other is not subscriber]
            if not self._subscribers:
                self._stop()

    def excluded(self) -> AbstractContextManager[object]:
        """For our own work: no recorder counts what is allocated and run in this context."""
        return profiler.record_range(EXCLUDED) if self._subscribers else nullcontext()

    def rss(self) -> int:
        """The size of the process, less what reading chunks has added to it."""
        return process_memory.rss() - self._own_growth

    def after_fork(self) -> None:
        """In a forked child the profiler is still on, but its subscribers will never finish."""
        self._subscribers = ()
        self.others.after_fork()
        for device in self.devices.values():
            device.after_fork()
        if self._thread != threading.get_ident():
            self._thread = None

    def _next_chunk(self, subscribers: Sequence[Subscriber]) -> None:
        # A chunk is many short-lived objects, which would set off one collection after another.
        before, resume_gc = process_memory.rss(), pause_gc()
        try:
            untraced(self._restart, subscribers)
        finally:
            resume_gc()
        self._own_growth += process_memory.rss() - before

    def _restart(self, subscribers: Sequence[Subscriber]) -> None:
        with self.excluded():  # Marks where the user's time ends.
            pass
        if any(one.wants_times for one in self._subscribers):
            for device in self.devices.values():
                device.synchronize()
        finished, self._subscribers = self._subscribers, ()
        results = None if self._thread is None else self._stop()
        # Start first: the results may hold the last reference to a tensor, and we need its free.
        if subscribers:
            self._start(subscribers)
        with self.excluded():
            if results is not None:
                for subscriber in finished:
                    subscriber.read(results)
            del results

    def _start(self, subscribers: Sequence[Subscriber]) -> None:
        self.records_shapes = any(one.wants_shapes for one in subscribers)
        times = self.devices["cuda"].runs_kernels and any(one.wants_times for one in subscribers)
        with self.others.starting_ours():
            profiler.start(self.records_shapes, times=times)
        self._chunk_range = profiler.record_range(profiler.CHUNK_RANGE)
        self._chunk_range.__enter__()
        for device in self.devices.values():
            device.start()
        self._subscribers, self._thread, self.polls_in_chunk = subscribers, threading.get_ident(), 0
        # The allocator warns whenever a tensor older than the chunk is freed. We follow those that
        # matter by weak reference, so the warning would only mislead.
        level = profiler.cpp_log_level()
        self._log_level, level.value = level.value, max(level.value, profiler.ERRORS_ONLY)

    def _stop(self) -> ProfilerResults:
        self._thread = self.error = None
        profiler.cpp_log_level().value = self._log_level
        self._chunk_range.__exit__(None, None, None)
        with self.others.stopping_ours():
            results = profiler.stop()
            if self.others.interrupted:
                self.error = MeasurementError(f"another thread ran a profiler, but {ONE_PROFILER}")
        for device in self.devices.values():
            try:
                device.stop(results)
            except MeasurementError as error:
                self.error = error
        return results


PROFILER = SharedProfiler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROFILER.after_fork)
