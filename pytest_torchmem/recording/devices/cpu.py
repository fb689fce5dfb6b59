"""The CPU, whose allocator reports exactly the bytes that were asked for."""

from collections.abc import Sequence

from pytest_torchmem.events import Allocate, Event, Free
from pytest_torchmem.recording.devices.device import Device
from pytest_torchmem.torch_compat.profiler import EventFields, ProfilerEvent


class Cpu(Device):
    def events_of(self, event: ProfilerEvent, fields: EventFields) -> Sequence[Event]:
        size = fields.alloc_size
        return (Allocate("cpu", fields.ptr, size) if size > 0 else Free("cpu", fields.ptr),)
