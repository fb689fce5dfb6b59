"""Passes each traced call to its handlers, which are looked up once per function."""

from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

from pytest_torchmem.recording.tracing import frames
from pytest_torchmem.recording.tracing.tracer import FrameCallbacks
from pytest_torchmem.torch_compat.traced_functions import TracedFunction

OnReturn: TypeAlias = Callable[[object], None]
Handler: TypeAlias = Callable[[FrameType], OnReturn | None]
"""Handles the start of a call, and returns what to do at its end."""


class FunctionHandlers(NamedTuple):
    """What to do at every call of one function."""

    on_call: Sequence[Handler] = ()
    on_line: Callable[[FrameType], None] | None = None
    on_exception: Callable[[], None] | None = None


class CallDispatcher:
    """Calls made by ``torch.compile``'s compiler are skipped: they are no part of the step."""

    def __init__(
        self, handlers_for: Callable[[FrameType, TracedFunction | None], FunctionHandlers]
    ) -> None:
        self._handlers_for = handlers_for
        # By id, as hashing code is slow. The entry keeps the code alive, and so its id unique.
        self._cache: dict[int, tuple[FunctionHandlers | None, CodeType]] = {}
        self._compiling = False

    def on_call(self, frame: FrameType) -> FrameCallbacks | None:
        if self._compiling:
            return None
        found = (self._cache.get(id(frame.f_code)) or self._look_up(frame))[0]
        if found is None:
            return None
        handlers, on_line, on_exception = found
        endings = [ending for handler in handlers if (ending := handler(frame))]
        if not endings:
            return FrameCallbacks(on_line, None, on_exception) if on_line or on_exception else None
        if len(endings) == 1:
            return FrameCallbacks(on_line, endings[0], on_exception)

        def on_return(value: object) -> None:
            for ending in reversed(endings):
                ending(value)

        return FrameCallbacks(on_line, on_return, on_exception)

    def _look_up(self, frame: FrameType) -> tuple[FunctionHandlers | None, CodeType]:
        traced = frames.traced_function_of(frame)
        found = self._handlers_for(frame, traced)
        if traced is TracedFunction.COMPILER:
            found = FunctionHandlers([*found.on_call, self._on_compiler])
        entry = self._cache[id(frame.f_code)] = found if any(found) else None, frame.f_code
        return entry

    def _on_compiler(self, frame: FrameType) -> OnReturn:
        self._compiling = True
        return lambda value: setattr(self, "_compiling", False)
