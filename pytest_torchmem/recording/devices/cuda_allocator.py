"""Turns what CUDA's caching allocator reports into the bytes that were asked for, and the rest.

The profiler gives the size of the block, which is rounded and depends on all that ran before.
The size that was asked for is in the allocator's own history, and the two are joined by address.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pytest_torchmem import notes
from pytest_torchmem.events import Allocate, AllocatorState, Event, Free
from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.profiler import EventFields, ProfilerEvent

Address = tuple[str, int]
"""A device's name, and a pointer into its memory."""
Traces = Sequence[Sequence[Mapping[str, Any]]]
"""The entries of the allocator's history, for each device."""

# These allocate their result themselves, first of all. Other products have aten::empty do it.
_MAKES_RESULT = re.compile(r"aten::(mm|bmm|addmm|addmv|baddbmm|_addmm_activation)")
PRODUCT = re.compile(rf"({_MAKES_RESULT.pattern}|aten::(addbmm|v?dot|_int_mm|_scaled_mm\w*))_?")
# These use cuBLAS too, but their workspace cannot be told from their results.
_MAY_USE_CUBLAS = re.compile(r"aten::.*(linalg|solve|cholesky|geqrf|slow_conv|grouped_mm).*")
_USUAL_WORKSPACES = (8_519_680, 32 * 2**20)


class CudaAllocations:
    """The events for what was allocated and freed while the profiler saw ``memory_events``.

    ``segments`` are from a memory snapshot before that time, and ``traces`` from one after it.
    ``cublas_blocks`` has the workspaces that cuBLAS keeps, and is updated here.
    """

    def __init__(
        self,
        memory_events: Sequence["MemoryEvent"],
        segments: Sequence[Mapping[str, Any]],
        traces: Traces,
        cublas_blocks: set[Address],
    ) -> None:
        self._cublas_blocks = cublas_blocks
        self._overhead_of: dict[Address, int] = {}
        self._overhead: Counter[str] = Counter()
        reserved: Counter[str] = Counter()
        for segment in segments:
            device = f"cuda:{segment['device']}"
            reserved[device] += segment["total_size"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    address = device, block["address"]
                    requested = 0 if address in cublas_blocks else block["requested_size"]
                    self._add_overhead(address, block["size"] - requested)
        cublas_blocks.intersection_update(self._overhead_of)
        self.opening = [self._state(device, size) for device, size in reserved.items()]
        self._events: dict[tuple[int, int, int], list[Event]] = {}
        requests = _requested_sizes(traces)
        to_come = Counter(_address_of(e.fields) for e in memory_events if e.fields.alloc_size > 0)
        for event in memory_events:
            fields, address = event.fields, _address_of(event.fields)
            self._overhead[address[0]] -= self._overhead_of.pop(address, 0)
            if fields.alloc_size > 0:
                asked = requests.get(address, ())
                known = len(asked) >= to_come[address]
                events = self._allocate(event, asked[-to_come[address]] if known else None)
                to_come[address] -= 1
            else:
                events = [] if address in cublas_blocks else [Free(*address)]
                cublas_blocks.discard(address)
            events.append(self._state(address[0], fields.total_reserved))
            self._events[event.time, fields.ptr, fields.alloc_size] = events

    def events_of(self, item: ProfilerEvent) -> list[Event]:
        fields = item.extra_fields
        return self._events[item.start_time_ns, fields.ptr, fields.alloc_size]

    def _state(self, device: str, reserved: int) -> AllocatorState:
        return AllocatorState(device, self._overhead[device], reserved)

    def _allocate(self, event: "MemoryEvent", requested: int | None) -> list[Event]:
        address, size = _address_of(event.fields), event.fields.alloc_size
        if PRODUCT.fullmatch(event.operator) and not event.is_result:
            self._cublas_blocks.add(address)
            self._add_overhead(address, size)
            return []
        if requested is None or requested > size:
            return [notes.CUDA_HISTORY_OFF, Allocate(*address, size)]
        self._add_overhead(address, size - requested)
        if requested in _USUAL_WORKSPACES and _MAY_USE_CUBLAS.fullmatch(event.operator):
            note = notes.CUBLAS_WORKSPACE.format(operator=event.operator)
            return [note, Allocate(*address, requested)]
        return [Allocate(*address, requested)]

    def _add_overhead(self, address: Address, overhead: int) -> None:
        self._overhead_of[address] = overhead
        self._overhead[address[0]] += overhead


class MemoryEvent(NamedTuple):
    """An allocation or a free, with the innermost operator around it."""

    time: int
    fields: EventFields
    operator: str
    is_result: bool


def memory_events_in(roots: Sequence[ProfilerEvent]) -> list[MemoryEvent]:
    """Those of CUDA, in order."""
    found: list[MemoryEvent] = []
    waiting = [("", False, roots)]
    while waiting:
        operator, result_is_next, items = waiting.pop()
        for item in items:
            if (name := item.name) != profiler.ALLOCATION_NAME:
                if children := item.children:
                    makes_result = bool(_MAKES_RESULT.fullmatch(name))
                    comes_next = makes_result and "out" not in item.overload_name
                    waiting.append((name, comes_next, children))
            elif (fields := item.extra_fields).device.type == "cuda":
                found.append(MemoryEvent(item.start_time_ns, fields, operator, result_is_next))
                result_is_next &= fields.alloc_size < 0
    return sorted(found, key=lambda event: event.time)


def _address_of(fields: EventFields) -> Address:
    return str(fields.device), fields.ptr


def _requested_sizes(traces: Traces) -> dict[Address, list[int]]:
    """In order. If the user records the history too, they start before the chunk does."""
    requests = defaultdict(list)
    for index, trace in enumerate(traces):
        for entry in trace:
            if entry["action"] == "alloc":
                requests[f"cuda:{index}", entry["addr"]].append(entry["size"])
    return requests
