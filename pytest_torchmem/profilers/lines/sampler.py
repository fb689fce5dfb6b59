"""Reads the memory of the process at each traced line, call or return."""

from collections.abc import Callable
from time import perf_counter
from types import FrameType

from pytest_torchmem.events import Emit, LineSample, SourceLine
from pytest_torchmem.recording.process_memory import NvmlReader, release_free_memory
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.tracer import FunctionHandlers, OnLine, OnReturn
from pytest_torchmem.torch_compat.traced_functions import TracedFunction

TRACE_EVENTS = ("line", "call", "return")
_GRACE_SECONDS = 1.0


class LineSampler:
    """Emits a `LineSample` at each of the ``events`` in a traced frame."""

    def __init__(
        self, is_traced: Callable[[FrameType], bool], events: set[str], nvml: NvmlReader, emit: Emit
    ) -> None:
        self._is_traced, self._events, self._nvml, self._emit = is_traced, events, nvml, emit
        self._on_line = self._sample_frame if "line" in events else None
        self._line: SourceLine | None = None
        self._with_line: SourceLine | None = None
        self._started, self._spent_releasing = perf_counter(), 0.0

    def on_running(self, frame: FrameType) -> OnLine | None:
        if not (self._on_line and self._is_traced(frame)):
            return None
        self._with_line = _line_of(frame)
        return self._on_line

    def handlers_for(self, frame: FrameType, traced: TracedFunction | None) -> FunctionHandlers:
        if not self._is_traced(frame):
            return FunctionHandlers()
        return FunctionHandlers([self._on_call], self._on_line)

    def sample(self, line: SourceLine | None, *, resumed: bool = False) -> None:
        self._line = line
        self._release_free_memory()
        process, total, _ = self._nvml.read(empty_cache=True)
        self._emit(LineSample(line, PROFILER.rss(), process, total, resumed))

    def _release_free_memory(self) -> None:
        """Returns freed pages to the system, for rss to show it. It gets half the time at most."""
        now = perf_counter()
        if self._spent_releasing < _GRACE_SECONDS + (now - self._started) / 2:
            release_free_memory()
            self._spent_releasing += perf_counter() - now

    def _sample_frame(self, frame: FrameType) -> None:
        line = _line_of(frame)
        # Python returns to the `with` line to leave the block, which is our work.
        self.sample(None if line == self._with_line else line)

    def _on_call(self, frame: FrameType) -> OnReturn | None:
        callers_line = self._line
        if "call" in self._events:
            self._sample_frame(frame)
        if "return" in self._events:
            return lambda value: self._sample_frame(frame)
        if self._on_line and callers_line:
            # In `y = model(x).float()`, Python reports no line between the return and the cast.
            return lambda value: self.sample(callers_line, resumed=True)
        return None


def _line_of(frame: FrameType) -> SourceLine:
    return SourceLine(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)
