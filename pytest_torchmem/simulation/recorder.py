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
from pytest_torchmem.simulation.simulation_mode import SimulationMode
from pytest_torchmem.simulation.simulator import Simulator
from pytest_torchmem.torch_compat.autograd import in_backward

_EVENTS_PER_CHUNK = 4096


class _SimulatedStorageTracker(StorageTracker):
    """Finds the simulated storage of a tensor, even of a real one from before the simulation."""

    def __init__(self, mode: SimulationMode) -> None:
        super().__init__(mode.router.emit)
        self._mode = mode

    def _storage_of(self, tensor: torch.Tensor) -> Storage | None:
        found = self._mode.storages.storages_of([self._mode.to_fake(tensor)])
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
        self._mode, self._router, self._consume = simulator.mode, simulator.router, consume
        self._queue: list[Event] = []
        super().__init__(to_track, self._emit, _SimulatedStorageTracker(self._mode), user_rules)

    def _start(self, undo: ExitStack, to_track: Iterable[object]) -> None:
        if in_backward() or self._mode.depth:
            raise MeasurementError(
                "a simulated measurement cannot start inside a backward pass or an operator. Move "
                "its `with` statement outside them."
            )
        self._router.emit()
        self._router.end_setup()
        if not self._router.queues:
            self._mode.placement.forget_freed()
        self._queue += self._router.opening_events()
        self._router.queues[self] = self._queue
        undo.callback(self._router.queues.pop, self)
        self.tracked.track(to_track)

    def _emit(self, *events: Event) -> None:
        self._router.emit()
        self._router.flush()
        for event in events:
            if type(event) is Enter and event.call is not None:
                target, arguments = event.call
                device = self._router.gpu.device
                event = event._replace(call=(target, arguments._replace(device=device)))
            self._queue.append(event)

    def flush(self) -> None:
        self._emit()
        chunk, self._queue[:] = self._queue[:], []
        untraced(self._consume, chunk)

    def poll(self, frame: FrameType) -> None:
        if len(self._queue) > _EVENTS_PER_CHUNK and not (in_backward() or self._mode.depth):
            self.flush()

    def end_step(self) -> None:
        self._emit(*self._mode.placement.notes())
        super().end_step()

    def end_warmup(self) -> None:
        self._queue += self._router.opening_events()
