"""The base class of all recorders."""

import gc
from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import TypeVar

from pytest_torchmem import notes
from pytest_torchmem.deferred import Deferred, complete, pending
from pytest_torchmem.events import Emit, SourceLine
from pytest_torchmem.recording.calls.graph_watch import GraphWatch
from pytest_torchmem.recording.calls.handlers import CallHandlers
from pytest_torchmem.recording.calls.setup import tracked_facts
from pytest_torchmem.recording.calls.tensorless_functions import TensorlessFunctions
from pytest_torchmem.recording.tracing.tracer import Tracer, untraced
from pytest_torchmem.recording.tracking.storages import StorageTracker
from pytest_torchmem.recording.tracking.tracked_tensors import TrackedTensors
from pytest_torchmem.torch_compat.traced_functions import TracedFunction

_Result = TypeVar("_Result", bound=Deferred)


class Recorder(AbstractContextManager[None]):
    """A context manager that turns its block into events.

    This class traces Python, for modules, optimizers and source lines. A subclass adds operators
    and allocations: `ProfilerRecorder` those of real tensors, and `SimulationRecorder` and
    `GraphRecorder` those of fake ones.
    """

    def __init__(
        self,
        to_track: Iterable[object],
        emit: Emit,
        storages: StorageTracker,
        user_rules: Container[Hashable],
        *,
        lines: bool = True,
        tensorless: TensorlessFunctions | None = None,
    ) -> None:
        """``user_rules`` has the operator names and code objects that have a user's FLOP rule."""
        self.emit, self.storages, self._to_track = emit, storages, to_track
        self.tracked = TrackedTensors(storages, emit)
        self._calls = CallHandlers(emit, self.poll, self.tracked, user_rules, lines, tensorless)
        self._tracer = Tracer(self._calls.handlers_for)

    @abstractmethod
    def _start(self, undo: ExitStack, to_track: Iterable[object]) -> None:
        """Starts recording operators and tracking ``to_track``. Its clean-up goes in ``undo``."""

    def flush(self) -> None:
        """Hands over the events so far. Call it only while no operator is running."""

    def poll(self, frame: FrameType) -> None:
        """Called at each traced line and module call: a chance to keep memory bounded."""

    @property
    def lines_run(self) -> Collection[SourceLine]:
        return self._calls.lines_run

    def watch_graphs(self) -> GraphWatch:
        """Call this before the block starts."""
        graphs = GraphWatch()
        self._calls.add({TracedFunction.BACKWARD: graphs.on_backward})
        return graphs

    def begin_step(self) -> None:
        """Called by ``measure_steps`` before each step."""

    def end_step(self) -> None:
        self._tracer.raise_if_failed()
        self.tracked.update_all()
        self.flush()

    def end_warmup(self) -> None:
        """The analysis is about to drop its notes. Those that still hold must be sent again."""

    def collect_garbage(self) -> None:
        gc.collect()
        self.flush()

    def _finish(self) -> None:
        """Hands over the last events."""
        self.end_step()

    def __enter__(self) -> None:
        # Dropped from self, or the recorder would keep alive what the block lets go of.
        to_track, self._to_track = self._to_track, ()
        with ExitStack() as undo:
            undo.callback(self.tracked.close)
            self._start(undo, to_track)
            if facts := tracked_facts(to_track):
                self.emit(*facts)
            self._undo = undo.pop_all()
        self._tracer.start(self._calls.on_running)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._undo:
            if not self._tracer.stop():
                self.emit(notes.TRACER_REPLACED)
            if error is not None:
                self.emit(notes.EXCEPTION)
            try:
                self._finish()
                self._tracer.raise_if_failed()
            except Exception as failure:
                self._tracer.fail(failure)
                # The block's own exception is more useful than what it did to the recording.
                if error is None:
                    raise

    @contextmanager
    def with_result(self, kind: type[_Result], build: Callable[[], _Result]) -> Iterator[_Result]:
        """Records the block. ``build`` then fills in the result, even if the block raises."""
        result = pending(kind)
        self.__enter__()
        try:
            with ExitStack() as recording:
                recording.push(self)
                yield result
        finally:
            if self._tracer.error is None:
                complete(result, untraced(build))
