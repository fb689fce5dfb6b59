"""A ``sys.settrace`` tracer that forwards every event to the previous one, such as coverage's."""

import sys
from collections.abc import Callable, Iterator, Sequence
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch.autograd.profiler import emit_itt, emit_nvtx

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording.tracing.frame_locals import drop_snapshot
from pytest_torchmem.torch_compat.modes import never_compile
from pytest_torchmem.torch_compat.traced_functions import TRACED_FUNCTIONS, TracedFunction

_TraceFunction = Callable[[FrameType, Any, Any], Any]
_Result = TypeVar("_Result")

OnLine: TypeAlias = Callable[[FrameType], None]
OnReturn: TypeAlias = Callable[[object], None]
"""Gets the returned value. Also called when an exception or a ``yield`` leaves the frame."""
Handler: TypeAlias = Callable[[FrameType], OnReturn | None]
"""Handles the start of a call, and returns what to do at its end."""

_BY_NAME = TRACED_FUNCTIONS | {
    ("threading", "start"): TracedFunction.THREAD_START,
    ("concurrent.futures.thread", "submit"): TracedFunction.THREAD_START,
    ("multiprocessing.pool", "_check_running"): TracedFunction.THREAD_START,
    ("concurrent.futures._base", "__init__"): TracedFunction.THREAD_START,
    ("trio._threads", "_send_message_to_trio"): TracedFunction.THREAD_START,
    ("asyncio.base_events", "call_soon_threadsafe"): TracedFunction.EVENT_LOOP_CALL,
    ("queue", "put"): TracedFunction.QUEUE_PUT,
    ("importlib._bootstrap", "_find_and_load"): TracedFunction.IMPORT,
}
_BY_CODE = {
    emitter.__enter__.__code__: TracedFunction.PROFILER_START for emitter in (emit_itt, emit_nvtx)
}


class FunctionHandlers(NamedTuple):
    """What to do at every call of one function."""

    on_call: Sequence[Handler] = ()
    on_line: OnLine | None = None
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
    """Passes each call to the handlers that ``handlers_for`` gave at that function's first call.

    It skips the calls made by ``torch.compile``'s compiler, which are no part of the step.
    """

    def __init__(
        self, handlers_for: Callable[[FrameType, TracedFunction | None], FunctionHandlers]
    ) -> None:
        self._handlers_for = handlers_for
        # By id, as hashing code is slow. The entry keeps the code alive, and so its id unique.
        self._cache: dict[int, tuple[FunctionHandlers | None, CodeType]] = {}
        self._trace_function = self._trace_call
        self.previous: _TraceFunction | None = None
        self._installed = self.active = self._compiling = False
        self.error: Exception | None = None
        """A handler's failure. It is kept here, because it must not surface in the traced code."""

    def start(self, on_running: Callable[[FrameType], OnLine | None]) -> None:
        """``on_running`` gives the line handler for each frame that is already running."""
        self.previous = sys.gettrace()
        for frame in reversed(list(running_frames(sys._getframe(1)))):
            if on_line := on_running(frame):
                handlers = FunctionHandlers(on_line=on_line)
                frame.f_trace = _FrameTracer(self, frame, handlers, [], frame.f_trace)
        self._installed = self.active = True
        sys.settrace(self._trace_function)

    def stop(self) -> bool:
        """Restores the previous trace function, and returns whether ours was still installed."""
        self._installed = self.active = False
        current = sys.gettrace()
        # Python drops a trace function that raises, as ours does on Ctrl-C.
        if current is self._trace_function or current is None:
            sys.settrace(self.previous)
        callee = None
        for frame in running_frames(sys._getframe(1)):
            if isinstance(local := frame.f_trace, _FrameTracer) and local.tracer is self:
                frame.f_trace, frame.f_trace_lines = local.previous, local.previous_lines
                # After a trace call, Python writes the snapshot back to the frame's variables.
                if callee is not _FrameTracer.__call__.__code__:
                    drop_snapshot(frame)
            callee = frame.f_code
        return current is self._trace_function

    def fail(self, error: Exception) -> None:
        """Ends the recording. The traced code gets the error only if it is that code's own."""
        self.active = False
        if _is_from_signal_handler(error):
            self.error = self.error or MeasurementError(
                f"a signal handler raised {type(error).__name__} while the recorder was at work. "
                "Let it raise outside the measured block."
            )
            raise error
        self.error = self.error or error

    def raise_if_failed(self) -> None:
        if isinstance(error := self.error, MeasurementError):
            raise error
        if error is not None:
            raise MeasurementError(f"the block could not be recorded: {error!r}") from error

    def call_previous(
        self, previous: _TraceFunction, frame: FrameType, event: str, arg: Any
    ) -> Any:
        before = sys.gettrace()
        result = previous(frame, event, arg)
        # Coverage's C tracer installs itself again whenever it is called.
        if self._installed and (current := sys.gettrace()) is not before:
            self.previous = current
            sys.settrace(before)
        return result

    @never_compile
    def _trace_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        previous = (
            None if self.previous is None else self.call_previous(self.previous, frame, event, arg)
        )
        if self.active and not self._compiling:
            try:
                if handlers := (self._cache.get(id(frame.f_code)) or self._look_up(frame))[0]:
                    on_return = [ending for start in handlers.on_call if (ending := start(frame))]
                    if on_return or handlers.on_line or handlers.on_exception:
                        return _FrameTracer(self, frame, handlers, on_return, previous)
            except CallRefused as refused:
                self.fail(refused.reason)
                raise refused.reason from None
            except Exception as error:
                self.fail(error)
        return previous

    def _look_up(self, frame: FrameType) -> tuple[FunctionHandlers | None, CodeType]:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        traced = _BY_NAME.get((module, code.co_name)) or _BY_CODE.get(code)
        handlers = self._handlers_for(frame, traced)
        if traced is TracedFunction.COMPILER:
            handlers = FunctionHandlers([*handlers.on_call, self._on_compiler])
        entry = self._cache[id(code)] = handlers if any(handlers) else None, code
        return entry

    def _on_compiler(self, frame: FrameType) -> OnReturn:
        self._compiling = True
        return lambda value: setattr(self, "_compiling", False)


def _is_from_signal_handler(error: Exception) -> bool:
    """Python runs a handler inside whatever is running, and passes it a number and that frame."""
    for frame, _ in walk_tb(error.__traceback__):
        name, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        if name != "pytest_torchmem" and frame.f_back is not None:
            for value in frame.f_locals.values():
                if any(one is frame.f_back for one in (value if type(value) is tuple else [value])):
                    return True
    return False


class CallRefused(Exception):
    """Raised by a handler to stop the traced call, which then raises ``reason``."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class _FrameTracer:
    """The local trace function of one frame."""

    __slots__ = ("_handlers", "_on_return", "previous", "previous_lines", "tracer")

    def __init__(
        self,
        tracer: Tracer,
        frame: FrameType,
        handlers: FunctionHandlers,
        on_return: list[OnReturn],
        previous: _TraceFunction | None,
    ) -> None:
        self.tracer, self._handlers, self._on_return = tracer, handlers, on_return
        self.previous, self.previous_lines = previous, frame.f_trace_lines
        previous_wants_lines = previous is not None and self.previous_lines
        frame.f_trace_lines = handlers.on_line is not None or previous_wants_lines

    @never_compile
    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        tracer, handlers = self.tracer, self._handlers
        if self.previous is not None and (event != "line" or self.previous_lines):
            self.previous = tracer.call_previous(self.previous, frame, event, arg) or self.previous
        if tracer.active:
            try:
                if event == "line" and handlers.on_line:
                    handlers.on_line(frame)
                elif event == "return":
                    for ending in reversed(self._on_return):
                        ending(arg)
                elif event == "exception" and handlers.on_exception:
                    handlers.on_exception()
            except Exception as error:
                tracer.fail(error)
        if event == "return":
            # A generator's frame lives on, perhaps beyond the block.
            frame.f_trace, frame.f_trace_lines = self.previous, self.previous_lines
        return None
