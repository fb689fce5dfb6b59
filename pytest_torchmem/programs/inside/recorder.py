"""The recorder for a whole program, which sleeps while the program leaves the GPU alone."""

import threading
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType

import torch

from pytest_torchmem import notes
from pytest_torchmem.analysis.flops.registry import USER_RULES, needs_shapes
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import Emit, Enter, Event, Leave, Scope, StepEnd
from pytest_torchmem.programs.inside.device import ProgramCuda
from pytest_torchmem.recording.profiler.recorder import ProfilerRecorder
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing import frames
from pytest_torchmem.torch_compat.autograd import in_backward
from pytest_torchmem.torch_compat.traced_functions import TracedFunction

SETUP = "setup"
"""The name of all that comes before the first call of a module."""
_IDLE_LINES = 20_000


class _State(Enum):
    ASLEEP = auto()
    WAKING = auto()  # The tracer is on, and the profiler has to wait until the kernel returns.
    AWAKE = auto()
    OFF = auto()


class ProgramRecorder(ProfilerRecorder):
    """Imports and the preparing of data run at full speed. The main thread's kernels wake it.

    What is allocated in between, or after it has had to give up, comes from the device's history.
    Python's cycle collector keeps running, as it does when the program runs for real.
    """

    def __init__(self, device: ProgramCuda, consume: Callable[[list[Event]], None]) -> None:
        self._device, self._state = device, _State.ASLEEP
        self._waiting: list[Event] = []
        self._idle_lines = self._open_scopes = 0
        self._in_setup = True
        self.after_optimizer: Callable[[], None] | None = None
        """Called when ``step`` returns, of anything that looks like an optimizer."""
        self.at_next_line: Callable[[], None] | None = None
        """Called at the next line outside a backward pass."""
        super().__init__((), consume, needs_shapes, USER_RULES, gates=True)
        # Advice needs what operators read. Unlike in a test, what an import allocates counts.
        self._calls.ignore(TracedFunction.IMPORT)
        # All on the GPU counts anyway, and a model that is only looked at may belong on the host.
        self._calls.ignore(TracedFunction.MODULE_ATTRIBUTE)

    @property
    def is_tracing(self) -> bool:
        return self._state in (_State.WAKING, _State.AWAKE) and _on_main_thread()

    @property
    def sees_allocations(self) -> bool:
        return self._state is _State.AWAKE and _on_main_thread()

    def on_kernel(self) -> None:
        self._idle_lines = 0
        if self._state is _State.ASLEEP and _on_main_thread():
            self._state = _State.WAKING
            self._tracer.start(self._calls.on_running)

    def poll(self, frame: FrameType) -> None:
        if in_backward():
            return
        if self.at_next_line:
            self.at_next_line()
        if self._state is _State.WAKING:
            self._start_profiler()
        elif self._state is _State.AWAKE:
            self._idle_lines += 1
            is_idle = self._idle_lines > _IDLE_LINES and not self._open_scopes
            if is_idle and frames.is_user_code(frame) and frames.outside_operators(frame):
                self._stop(_State.ASLEEP)
            else:
                self._flush_if_due(frame)

    def mark_step(self, name: str) -> None:
        PROFILER.others.stop_revived()
        if self.is_tracing:
            self.tracked.update_all()
            self.emit(StepEnd(name))
            if self._tracer.error and not in_backward():
                self._give_up(str(self._tracer.error))
        elif self._state in (_State.ASLEEP, _State.OFF):
            self._catch_up(StepEnd(name))

    def finish(self) -> None:
        if self.is_tracing:
            self.tracked.update_all()
            self._stop(_State.OFF)
        self._state = _State.OFF
        if error := self._tracer.error:
            self._waiting.append(notes.PARTLY_ATTRIBUTED.format(reason=_sentence(str(error))))
        self._catch_up()

    def leave_in_fork(self) -> None:
        """The child has no profiler that it could read, and is usually a DataLoader's worker."""
        if self._state in (_State.WAKING, _State.AWAKE):
            self._tracer.stop()
            self._state = _State.OFF

    def _emitter(self) -> Emit:
        return self._emit

    def _emit(self, *events: Event) -> None:
        first = events[0]
        if type(first) is Enter:
            self._open_scopes += 1
            if self._in_setup and first.scope is Scope.MODULE:
                self._in_setup, events = False, (StepEnd(SETUP), *events)
        elif type(first) is Leave:
            self._open_scopes -= 1
        if self._state is _State.AWAKE:
            self._reader.emit(*events)
        else:
            self._waiting += events
        if first == Leave(Scope.OPTIMIZER) and not self._open_scopes and self.after_optimizer:
            self.after_optimizer()

    def _start_profiler(self) -> None:
        self._catch_up()
        try:
            PROFILER.join(self)
        except MeasurementError as error:
            self._give_up(str(error))
        else:
            self._state = _State.AWAKE

    def _catch_up(self, *last: Event) -> None:
        is_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        unseen = self._device.take_unseen() if is_started else []
        waiting, self._waiting = self._waiting, []
        self._consume([*unseen, *waiting, *last])

    def _stop(self, state: _State) -> None:
        if not self._tracer.stop():
            self._waiting.append(notes.TRACER_REPLACED)
        if self._state is _State.AWAKE:
            PROFILER.leave(self)
        self._state = state

    def _give_up(self, reason: str) -> None:
        self._tracer.fail(MeasurementError(reason))
        self._stop(_State.OFF)

    def _on_profiler_start(self, frame: FrameType) -> None:
        self._give_up("the program runs a profiler of its own")


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _sentence(text: str) -> str:
    return text.partition("\n")[0].rstrip(".")
