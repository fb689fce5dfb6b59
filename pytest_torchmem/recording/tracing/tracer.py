"""A ``sys.settrace`` tracer that forwards every event to the previous one, such as coverage's."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording.tracing.frame_locals import drop_snapshot
from pytest_torchmem.torch_compat.modes import never_compile

_TraceFunction = Callable[[FrameType, Any, Any], Any]
_Result = TypeVar("_Result")


class FrameCallbacks(NamedTuple):
    """What to call while one frame runs."""

    on_line: Callable[[FrameType], None] | None = None
    on_return: Callable[[object], None] | None = None
    """Gets the returned value. Also called when an exception or a ``yield`` leaves the frame."""
    on_exception: Callable[[], None] | None = None


def running_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def untraced(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls the function with our tracers switched off. Other tracers stay on."""
    current = foreign = sys.gettrace()
    while isinstance(ours := getattr(foreign, "__self__", None), Tracer):
        foreign = ours.previous
    if foreign is current:
        return function(*arguments)
    sys.settrace(foreign)
    try:
        return function(*arguments)
    finally:
        sys.settrace(current)


class Tracer:
    """Passes each new frame to ``on_call``. An error in a callback is kept, not raised there."""

    def __init__(self, on_call: Callable[[FrameType], FrameCallbacks | None]) -> None:
        self._on_call = on_call
        self._trace_function = self._trace_call
        self.previous: _TraceFunction | None = None
        self._installed = self.active = False
        self.error: Exception | None = None
        """Our own failure, which must not surface in the traced code."""

    def start(self, on_running: Callable[[FrameType], FrameCallbacks | None]) -> None:
        self.previous = sys.gettrace()
        for frame in reversed(list(running_frames(sys._getframe(1)))):
            if callbacks := on_running(frame):
                frame.f_trace = _FrameTracer(self, frame, callbacks, frame.f_trace)
        self._installed = self.active = True
        sys.settrace(self._trace_function)

    def stop(self) -> bool:
        """Restores the previous trace function, and returns whether ours was still installed."""
        self._installed = self.active = False
        current = sys.gettrace()
        # Python drops a trace function that raises, as ours does on Ctrl-C.
        if current is self._trace_function or current is None:
            sys.settrace(self.previous)
        for frame in running_frames(sys._getframe(1)):
            if isinstance(local := frame.f_trace, _FrameTracer) and local.tracer is self:
                frame.f_trace, frame.f_trace_lines = local.previous, local.previous_lines
                drop_snapshot(frame)
        return current is self._trace_function

    def fail(self, error: Exception) -> None:
        self.active, self.error = False, self.error or error

    def raise_if_failed(self) -> None:
        if isinstance(error := self.error, MeasurementError):
            raise error
        if error is not None:
            raise MeasurementError(f"the block could not be recorded: {error!r}") from error

    def forward(self, previous: _TraceFunction, frame: FrameType, event: str, arg: Any) -> Any:
        before = sys.gettrace()
        result = previous(frame, event, arg)
        # Coverage's C tracer installs itself again whenever it is called.
        if self._installed and (current := sys.gettrace()) is not before:
            self.previous = current
            sys.settrace(before)
        return result

    @never_compile
    def _trace_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        previous = None if self.previous is None else self.forward(self.previous, frame, event, arg)
        if self.active:
            try:
                if callbacks := self._on_call(frame):
                    return _FrameTracer(self, frame, callbacks, previous)
            except CallRefused as refused:
                self.fail(refused.reason)
                raise refused.reason from None
            except Exception as error:
                self.fail(error)
        return previous


class CallRefused(Exception):
    """Raised by a callback to stop the traced call, which then raises ``reason``."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class _FrameTracer:
    """The local trace function of one frame."""

    __slots__ = ("_callbacks", "previous", "previous_lines", "tracer")

    def __init__(
        self,
        tracer: Tracer,
        frame: FrameType,
        callbacks: FrameCallbacks,
        previous: _TraceFunction | None,
    ) -> None:
        self.tracer = tracer
        self._callbacks = callbacks
        self.previous = previous
        self.previous_lines = frame.f_trace_lines
        frame.f_trace_lines = bool(
            callbacks.on_line or (previous is not None and self.previous_lines)
        )

    @never_compile
    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        tracer, callbacks = self.tracer, self._callbacks
        if self.previous is not None and (event != "line" or self.previous_lines):
            self.previous = tracer.forward(self.previous, frame, event, arg) or self.previous
        if tracer.active:
            try:
                if event == "line" and callbacks.on_line:
                    callbacks.on_line(frame)
                elif event == "return" and callbacks.on_return:
                    callbacks.on_return(arg)
                elif event == "exception" and callbacks.on_exception:
                    callbacks.on_exception()
            except Exception as error:
                tracer.fail(error)
        if event == "return":
            # A generator's frame lives on, perhaps beyond the block.
            frame.f_trace, frame.f_trace_lines = self.previous, self.previous_lines
        return None
