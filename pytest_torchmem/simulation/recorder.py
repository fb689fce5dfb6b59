"""The recorder for a measurement inside ``simulate``."""

from collections.abc import Callable, Container, Hashable, Iterable
from contextlib import ExitStack
from types import FrameType

import torch

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import Enter, Event, Storage
from pytest_torchmem.recording.recorder import Recorder
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.recording.tracking.storages import StorageTracker
from pytest_torchmem.simulation.simulator import Simulator
from pytest_torchmem.torch_compat.autograd import in_backward

_EVENTS_PER_CHUNK = 4096


class _SimulatedStorageTracker(StorageTracker):
    """Gives the simulation's own storages, even for a tensor that is older than it."""

    def __init__(self, simulator: Simulator) -> None:
        super().__init__(simulator.router.emit)
        self._simulator = simulator

    def _storage_of(self, tensor: torch.Tensor) -> Storage | None:
        found = self._simulator.storages.storages_of([self._simulator.mode.to_fake(tensor)])
        return found[0] if found else None


class SimulationRecorder(Recorder):
    """Gets operators and allocations from the simulator, and gives the events to ``consume``."""

    def __init__(
        self,
        simulator: Simulator,
        to_track: Iterable[object],
        consume: Callable[[list[Event]], None],
        user_rules: Container[Hashable],
    ) -> None:
        self._simulator, self._router, self._consume = simulator, simulator.router, consume
        self._queue: list[Event] = []
        super().__init__(to_track, self._emit, _SimulatedStorageTracker(simulator), user_rules)

    def _start(self, undo: ExitStack, to_track: Iterable[object]) -> None:
        if in_backward() or self._simulator.mode.depth:
            raise MeasurementError(
                "a simulated measurement cannot start inside a backward pass or an operator. Move "
                "its `with` statement outside them."
            )
        self._router.log.emit()
        self._router.end_setup()
        self._queue += self._router.opening_events()
        self._router.queues[self] = self._queue
        undo.callback(self._router.queues.pop, self)
        self.tracked.track(to_track)

    def _emit(self, *events: Event) -> None:
        self._router.log.emit()
        self._router.flush()
        for event in events:
            if type(event) is Enter and event.call is not None:
                target, arguments = event.call
                device = self._simulator.gpu.device
                event = event._replace(call=(target, arguments._replace(device=device)))
            self._queue.append(event)

    def flush(self) -> None:
        self._emit()
        chunk, self._queue[:] = self._queue[:], []
        untraced(self._consume, chunk)

    def poll(self, frame: FrameType) -> None:
        is_due = len(self._queue) > _EVENTS_PER_CHUNK
        if is_due and not (in_backward() or self._simulator.mode.depth):
            self.flush()

    def end_warmup(self) -> None:
        self._queue += self._router.opening_events()
