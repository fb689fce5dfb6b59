"""The virtual GPU as the recorder of a whole program sees it: with what the profiler misses."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from pytest_torchmem.events import AllocatorState, Event, Free, SourceLine, UnseenAllocate
from pytest_torchmem.gpus import Gpu
from pytest_torchmem.programs.allocator.history import AllocatorHistory, HistoryEntry
from pytest_torchmem.recording.devices.cuda_allocator import MemoryEvent, Traces
from pytest_torchmem.torch_compat.profiler import EventFields, ProfilerEvent
from pytest_torchmem.virtual_gpu.device import VirtualCuda


class ProgramCuda(VirtualCuda):
    """Adds the allocations of other threads, and of the times when the profiler is off."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.name)
        self.history = AllocatorHistory(gpu.usable or 0)
        self.origins: dict[int, tuple[str, SourceLine | None]] = {}
        """The operator and the line, by address, of allocations that the profiler will not see."""
        self._unseen_after: dict[tuple[int, int, int], list[Event]] = {}

    def take_unseen(self) -> list[Event]:
        """For the time since the profiler stopped."""
        events: list[Event] = [*self.take_notes()]
        for index, entries in self.history.take().items():
            events += self._unseen(index, entries)
        return events

    def events_of(self, event: ProfilerEvent, fields: EventFields) -> Sequence[Event]:
        unseen = self._unseen_after.get((event.start_time_ns, fields.ptr, fields.alloc_size), ())
        return [*super().events_of(event, fields), *unseen]

    def _traces_for(self, seen: Sequence[MemoryEvent]) -> Traces:
        """The profiler's events are some of the history's, in the same order."""
        taken, self._unseen_after = self.history.take(), {}
        leading: list[Event] = []
        traces: list[list[dict[str, object]]] = [[] for _ in range(max(taken, default=0) + 1)]
        for index, entries in taken.items():
            places: dict[tuple[bool, int], deque[int]] = defaultdict(deque)
            for place, entry in enumerate(entries):
                places[entry.is_allocation, entry.address].append(place)
            # As early as they may have been, so that a layer never holds what is not yet there.
            done, unseen = 0, leading
            for time, fields, _, _ in seen:
                if fields.device.index != index:
                    continue
                waiting = places[fields.alloc_size > 0, fields.ptr]
                while waiting and waiting[0] < done:
                    waiting.popleft()
                if waiting:
                    unseen += self._unseen(index, entries[done : waiting[0]])
                    entry, done = entries[waiting[0]], waiting[0] + 1
                    unseen = self._unseen_after[time, fields.ptr, fields.alloc_size] = []
                    if entry.is_allocation:
                        request = {"action": "alloc", "addr": entry.address, "size": entry.size}
                        traces[index].append(request)
            unseen += self._unseen(index, entries[done:])
        self.leading_events = leading
        return traces

    def _unseen(self, index: int, entries: Iterable[HistoryEntry]) -> Iterator[Event]:
        device = f"cuda:{index}"
        for is_allocation, address, size, reserved in entries:
            if is_allocation:
                operator, line = self.origins.get(address, ("", None))
                yield UnseenAllocate(device, address, size, operator, line)
                yield AllocatorState(device, 0, reserved)
            else:
                yield Free(device, address)
