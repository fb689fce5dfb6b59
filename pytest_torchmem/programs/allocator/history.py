"""Reads the allocator's own history, which has the allocations of every thread."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_torchmem.programs.allocator.trace import EMPTY_CACHE, Trace
from pytest_torchmem.torch_compat.whole_program import take_snapshot

_GROWS, _SHRINKS = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")
# A request may be rounded up by this much, to a segment or to an expandable segment's page.
_MOST_ROUNDING = 20 * 2**20


class HistoryEntry(NamedTuple):
    """An allocation or a free, with what the device had reserved after it."""

    is_allocation: bool
    address: int
    size: int
    reserved: int


class DeviceHistory:
    """Builds one device's `Trace`, a snapshot at a time."""

    def __init__(self, usable: int) -> None:
        self.trace = Trace()
        self.first_too_large: int | None = None
        """The first request that did not fit."""
        self._usable = self._limit = usable
        self._reserved = 0
        self._before_release: int | None = None
        self._streams: dict[int, int] = {}
        self._frees: dict[int, int] = {}
        """For each address in use, the trace's action that frees it."""

    def read(
        self, entries: Sequence[Mapping[str, Any]], segments: Sequence[Mapping[str, Any]]
    ) -> Iterator[HistoryEntry]:
        """``segments`` are the state after the last of the ``entries``."""
        for entry in entries:
            action, size = entry["action"], entry["size"]
            if action == "alloc":
                yield self._allocate(entry["addr"], size, entry["stream"])
            elif action == "free_requested":
                yield HistoryEntry(False, entry["addr"], size, self._reserved)
            elif action == "free_completed":  # Later, if another stream has used the block.
                self._free(entry["addr"])
            elif action in _GROWS:
                self._reserved += size
            elif action in _SHRINKS:
                self._before_release = self._before_release or self._reserved
                self._reserved -= size
            elif action == "oom" and self.first_too_large is None:
                self.first_too_large = size
        yield from self._catch_up(segments)

    def _catch_up(self, segments: Sequence[Mapping[str, Any]]) -> Iterator[HistoryEntry]:
        """Another thread may allocate between a snapshot and the clearing of the history."""
        self._reserved = sum(segment["total_size"] for segment in segments)
        active = {
            block["address"]: (block["requested_size"], segment["stream"])
            for segment in segments
            for block in segment["blocks"]
            if block["state"] != "inactive"
        }
        for address in self._frees.keys() - active.keys():
            self._free(address)
            yield HistoryEntry(False, address, 0, self._reserved)
        for address in active.keys() - self._frees.keys():
            yield self._allocate(address, *active[address])

    def _allocate(self, address: int, size: int, stream: int) -> HistoryEntry:
        self._free(address)
        self._settle_release(size + _MOST_ROUNDING)
        number = self._streams.setdefault(stream, len(self._streams))
        self._frees[address] = self.trace.allocate(size, number)
        self._limit = max(self._limit, self._reserved)
        if self.first_too_large is None and self._reserved > self._usable:
            self.first_too_large = size
        return HistoryEntry(True, address, size, self._reserved)

    def _free(self, address: int) -> None:
        if (action := self._frees.pop(address, None)) is not None:
            self._settle_release(0)
            self.trace.actions.append(action)

    def _settle_release(self, request: int) -> None:
        """Segments go back for ``empty_cache``, or to make room, which a replay does by itself."""
        if self._before_release and self._before_release + request <= self._limit:
            self.trace.actions.append(EMPTY_CACHE)
        self._before_release = None


class AllocatorHistory:
    """The histories of all devices, by index."""

    def __init__(self, usable: int) -> None:
        self.devices: dict[int, DeviceHistory] = defaultdict(lambda: DeviceHistory(usable))

    def take(self) -> dict[int, list[HistoryEntry]]:
        """All that has happened since the last take."""
        snapshot, taken = take_snapshot(), {}
        for index, entries in enumerate(snapshot["device_traces"]):
            segments = [one for one in snapshot["segments"] if one["device"] == index]
            if segments or index in self.devices or any(one["size"] for one in entries):
                taken[index] = list(self.devices[index].read(entries, segments))
        return taken
