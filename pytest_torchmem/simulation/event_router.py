"""Passes a simulation's events through the GPU's allocator, and on to the running recorders."""

import gc

import torch

from pytest_torchmem import notes
from pytest_torchmem.events import Event, Free, Storage
from pytest_torchmem.recording.tracing.frames import running_line
from pytest_torchmem.simulation.fake.event_log import EventLog
from pytest_torchmem.simulation.memory.simulated_gpu import SimulatedGpu
from pytest_torchmem.torch_compat.autograd import in_backward


class EventRouter(EventLog):
    """A log whose events wait until a `flush` copies them to each recorder's list in ``queues``."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.queues: dict[object, list[Event]] = {}
        self.early_free: tuple[Free, int] | None = None
        """A free that, if it comes before the next `flush`, goes to this place in the events."""
        self._lasting_notes = [notes.PREDICTED if gpu.is_cuda else notes.PREDICTED_CPU]
        """Those that hold for every later measurement."""

    def imitate_in_place(self, storage: Storage) -> None:
        """If this input dies with the operator, it is freed before the result is allocated."""
        self.early_free = Free(storage.device, storage.address), len(self.events)

    def emit_memory(self, *events: Event) -> None:
        """`emit`, for allocations and frees."""
        if self.early_free and events == (self.early_free[0],) and type(events[0]) is Free:
            self.events.insert(self.early_free[1], events[0])
            self.early_free = None
        else:
            self.emit(*events)

    def check_device_index(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index:
            self.emit(notes.SEVERAL_GPUS)

    def note_offloading(self) -> None:
        if self.gpu.is_cuda:
            self.emit(notes.OFFLOADING)

    def note_from_now_on(self, note: notes.Note) -> None:
        if note not in self._lasting_notes:
            self._lasting_notes.append(note)
            self.emit(note)

    def flush(self, operator: str = "", *, computes: bool = False) -> None:
        """``operator`` has just run. If it ``computes``, as a matmul does, then setup is over."""
        self.early_free = None
        waiting, self.events = self.events, []
        events = [*self.gpu.replay(waiting), *self.gpu.state_if_changed()]
        for queue in self.queues.values():
            queue += events
        out_of_memory = self.gpu.out_of_memory
        if out_of_memory and not out_of_memory.operator:
            out_of_memory.operator, out_of_memory.line = operator or "an allocation", running_line()
            out_of_memory.in_setup = not (self.queues or computes or in_backward())

    def end_setup(self) -> None:
        """A step is about to run. A model too large to be built on the GPU may still fit on it."""
        self.flush()
        if self.gpu.out_of_memory and self.gpu.out_of_memory.in_setup:
            gc.collect()
            self.flush()
            self.gpu.copy_from_host()
            if out_of_memory := self.gpu.out_of_memory:
                out_of_memory.operator = "copying what was set up to the GPU"
                out_of_memory.in_setup = False
            else:
                self._lasting_notes.append(notes.SETUP_ON_HOST)

    def opening_events(self) -> list[Event]:
        """What a recorder that starts now must know."""
        return [*self.gpu.state(), *self._lasting_notes]
