"""The protocol by which a device type's memory is recorded, and its simplest case: the CPU."""

from collections.abc import Sequence
from typing import Protocol

from pytest_torchmem.events import Allocate, Event, Free
from pytest_torchmem.torch_compat.profiler import EventFields, ProfilerEvent, ProfilerResults


class Device(Protocol):
    """Turns what one type of device's allocator tells the profiler into events.

    To add a type, subclass this and list it in `DEVICE_TYPES`. Only `events_of` must be written.
    It and `opening_events` are about the chunk that was last given to `stop`.
    """

    has_events: bool = True
    """Whether the device was initialized during that chunk."""
    leading_events: Sequence[Event] = ()
    """What happened in that chunk before the first allocation that the profiler saw."""
    closing_events: Sequence[Event] = ()
    """What that chunk must end with, such as notes on why its figures may be wrong."""
    runs_kernels: bool = True
    """If not, the profiler has no times to record for it."""

    def events_of(self, event: ProfilerEvent, fields: EventFields) -> Sequence[Event]:
        """For an allocation or a free that the profiler recorded."""

    def opening_events(self, name: str) -> Sequence[Event]:
        """What a chunk must start with if its block uses this accelerator, such as "cuda:0"."""
        return ()

    def start(self) -> None:
        """The profiler has started a chunk."""
        return

    def stop(self, results: ProfilerResults) -> None:
        """The profiler has stopped. Raises `MeasurementError` if the chunk cannot be read."""
        return

    def synchronize(self) -> None:
        """Waits for running kernels, so that their times are in the profiler's results."""
        return

    def after_fork(self) -> None:
        return


class Cpu(Device):
    """Its allocator reports exactly the bytes that were asked for."""

    def events_of(self, event: ProfilerEvent, fields: EventFields) -> Sequence[Event]:
        size = fields.alloc_size
        return (Allocate("cpu", fields.ptr, size) if size > 0 else Free("cpu", fields.ptr),)
