"""Translates the profiler's results into events, with the recorder's own events in their places."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

import torch

from pytest_torchmem import events, notes
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import End, Event, Operator, Timestamp
from pytest_torchmem.notes import Note
from pytest_torchmem.recording.devices.supported import has_other_accelerator, supported_name
from pytest_torchmem.recording.distributed.collectives import Collectives, with_buffers_as_workspace
from pytest_torchmem.recording.profiler.input_reader import reads_of
from pytest_torchmem.recording.profiler.machine_choices import CHOICES, dependence_of
from pytest_torchmem.recording.profiler.operator_reader import OperatorReader
from pytest_torchmem.recording.shared_profiler import EXCLUDED, PROFILER
from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.profiler import ProfilerEvent, ProfilerResults

_END = End()
_MARKER = "torchmem "
_marker_numbers = itertools.count()


@cache
def _type_of(device: torch.device) -> str:
    return device.type  # Slow enough to cache: it is read for every allocation.


class EventReader:
    """Our own events get into the profiler's order as markers: empty ranges with unique names."""

    def __init__(
        self,
        needs_shapes: Callable[[str], bool] | None,
        user_rules: Container[Hashable],
        *,
        times: bool,
        reads: bool,
    ) -> None:
        self._times, self._reads = times, reads and needs_shapes is not None
        self._markers: dict[str, tuple[Event, ...]] = {}
        self._devices_used = {"cpu"}
        self.notes_sent: set[Note] = set()
        self.collectives = Collectives(self.emit, with_shapes=needs_shapes is not None)
        self._operators = OperatorReader(needs_shapes, user_rules, self.collectives)

    def emit(self, *emitted: Event) -> None:
        if type(note := emitted[0]) is Note:
            if note in self.notes_sent:
                return
            self.notes_sent.add(note)
        if self.collectives.may_be_running:
            self.collectives.gloo.wait_until_idle()
        name = f"{_MARKER}{next(_marker_numbers)}"
        self._markers[name] = emitted
        # An instant, not a range around the code: no range may be open when a chunk ends.
        with profiler.record_range(name):
            pass

    def translate(self, results: ProfilerResults) -> list[Event]:
        if PROFILER.error:
            raise PROFILER.error
        markers, self._markers = self._markers, {}
        roots = profiler.roots_of(results)
        if self._times:
            roots = [root for root in roots if root.tag != profiler.DRIVER_TAG]
        chunk = [first for device in PROFILER.devices.values() for first in device.leading_events]
        if len({root.start_tid for root in roots}) > 1:
            roots = self.collectives.without_gloo_threads(roots)
            if len({root.start_tid for root in roots}) > 1:
                chunk.append(notes.OTHER_THREADS)
        if self._times and roots:
            chunk.append(Timestamp(roots[0].start_time_ns, is_overhead=True))
        self._walk(results, roots, markers, chunk)
        # A storage may die on a thread that is not profiled, or between chunks. Any other marker
        # that was not found means a gap in the recording.
        if any(not isinstance(lost[0], events.StorageDied) for lost in markers.values()):
            raise MeasurementError(
                "something switched torch's profiler off inside the block. Move that code outside."
            )
        chunk += (last for device in PROFILER.devices.values() for last in device.closing_events)
        if any(device.has_events for name, device in PROFILER.devices.items() if name != "cpu"):
            chunk = list(self._of_used_devices(chunk))
        return list(with_buffers_as_workspace(chunk)) if self.collectives.seen else chunk

    def _walk(
        self,
        results: ProfilerResults,
        roots: list[ProfilerEvent],
        markers: dict[str, tuple[Event, ...]],
        chunk: list[Event],
    ) -> None:
        """The hottest loop that we have. Each read of an item's attribute is a call into C++."""
        flat_events = cache(lambda: {flat.correlation_id(): flat for flat in results.events()})
        times, by_name, append = self._times, self._operators.without_arguments, chunk.append
        kernels = profiler.kernel_times(results) if times else Counter()
        devices, open_by_name, reads_all = PROFILER.devices, 0, has_other_accelerator()
        outermost = sys.maxsize  # Where the running operator's children begin in `waiting`.
        # Our events wait here too, behind an item's children. An Operator stands for its own end.
        waiting: list[ProfilerEvent | Operator | End | Timestamp] = [*reversed(roots)]
        while waiting:
            item = waiting.pop()
            if type(item) is Operator:
                open_by_name -= 1
                # Most operators are views or work in place, and so tell us nothing.
                if chunk[-1] is item and item.sequence < 0:
                    chunk.pop()
                else:
                    append(_END)
                continue
            if type(item) is End or type(item) is Timestamp:
                append(item)
                continue
            if TYPE_CHECKING:
                assert not isinstance(item, Operator | End | Timestamp)
            if (name := item.name) == profiler.ALLOCATION_NAME:
                fields = item.extra_fields
                if device := devices.get(_type_of(fields.device)):
                    chunk += device.events_of(item, fields)
                elif fields.alloc_size > 0:  # A free may be of an earlier test's tensor.
                    supported_name(fields.device)  # Raises.
                continue
            if name.startswith(_MARKER):
                if times:
                    append(Timestamp(item.start_time_ns))
                    waiting.append(Timestamp(item.end_time_ns, is_overhead=True))
                chunk += markers.pop(name, ())
                if name == EXCLUDED:
                    waiting += _markers_and_frees_in(item)
                continue
            start: Sequence[Event]
            if self._reads and (len(waiting) < outermost or reads_all):
                chunk += reads_of(name, item)
                outermost = len(waiting) if "::" in name else sys.maxsize
            if name in CHOICES:
                chunk += dependence_of(name, item)
            if operator := by_name(name):
                children = item.children
                # The autograd nodes of an inner operator are charged to the outer one anyway.
                if not open_by_name and (sequence := item.extra_fields.sequence_number) >= 0:
                    operator = Operator(name, sequence)
                elif not (children or times):
                    continue
                open_by_name += 1
                start = (operator,)
                waiting.append(operator)
            elif item.tag == profiler.OPERATOR_TAG:
                children = item.children
                if start := self._operators.start_of(name, item, flat_events):
                    waiting.append(_END)
            else:
                continue
            if times and start:
                append(Timestamp(item.start_time_ns))
                waiting.append(Timestamp(item.end_time_ns))
            chunk += start
            if kernels and item.correlation_id in kernels:
                append(events.KernelTime(kernels[item.correlation_id]))
            waiting += children[::-1]

    def _of_used_devices(self, chunk: Sequence[Event]) -> Iterator[Event]:
        """A block reports nothing about a GPU that it does not use, whatever is left on that."""
        used = self._devices_used
        for event in chunk:
            if isinstance(event, events.Allocate | events.UnseenAllocate | events.Read):
                used.add(event.device)
            elif type(event) is events.Holdings:
                used |= event.devices
        for name in sorted(used):
            yield from PROFILER.devices[name.partition(":")[0]].opening_events(name)
        for event in chunk:
            if not isinstance(event, events.Free | events.AllocatorState) or event.device in used:
                yield event


def _markers_and_frees_in(excluded: ProfilerEvent) -> list[ProfilerEvent]:
    """In reverse order. They still count: what our own work frees may belong to the block."""
    kept, waiting = [], excluded.children
    while waiting:
        item = waiting.pop()
        if item.name == profiler.ALLOCATION_NAME:
            kept += [item] if item.extra_fields.alloc_size < 0 else []
        elif item.name.startswith(_MARKER):
            kept.append(item)
        else:
            waiting += item.children
    return kept
