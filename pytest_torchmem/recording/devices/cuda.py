"""CUDA devices. Recording them never initializes CUDA."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from pytest_torchmem import notes
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import Event
from pytest_torchmem.recording.devices.cuda_allocator import (
    Address,
    CudaAllocations,
    MemoryEvent,
    Traces,
    memory_events_in,
)
from pytest_torchmem.recording.devices.device import Device
from pytest_torchmem.torch_compat import cuda_memory, profiler
from pytest_torchmem.torch_compat.profiler import EventFields, ProfilerEvent, ProfilerResults

IS_BUILT: bool = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
_UNREADABLE = "CUDA's allocator could not be read: {!r}"


class Cuda(Device):
    """Records the caching allocator's history beside each of the profiler's chunks."""

    def __init__(self) -> None:
        self._running = self._awaits_init = self._history_is_ours = self.has_events = False
        self._before: list[dict[str, Any]] | None = None
        """The allocator's segments when the chunk began."""
        self._cublas: set[Address] = set()
        self._error = ""
        self._opening_note = notes.CUDA_UNVERIFIED

    def events_of(self, event: ProfilerEvent, fields: EventFields) -> Sequence[Event]:
        if self.has_events:
            return self._allocations.events_of(event)
        if fields.alloc_size > 0:
            raise MeasurementError(
                f"the block allocated on {fields.device} before torch.cuda was initialized. "
                "Call torch.cuda.init() before it."
            )
        return ()

    def opening_events(self, name: str) -> Sequence[Event]:
        states = [state for state in self._allocations.opening if state.device == name]
        return [self._opening_note, *states]

    def start(self) -> None:
        if not IS_BUILT:
            return
        # Backward then runs on the calling thread, as on the CPU. On autograd's own thread the
        # tracer would miss recomputation and hooks, and their nodes would be numbered from 0 again.
        self._threading = torch.autograd.set_multithreading_enabled(False)
        self._running, self._before, self._error = True, None, ""
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._begin_history()
        elif not self._awaits_init:
            self._awaits_init = True
            cuda_memory.call_on_init(self._begin_history)

    def stop(self, results: ProfilerResults) -> None:
        if not IS_BUILT:
            return
        self._threading.__exit__(None, None, None)
        self._running = self.has_events = False
        if self._error:
            raise MeasurementError(self._error)
        if self._before is not None:
            try:
                seen = memory_events_in(profiler.roots_of(results))
                traces = self._traces_for(seen)
                self._allocations = CudaAllocations(seen, self._before, traces, self._cublas)
            except Exception as error:
                raise MeasurementError(_UNREADABLE.format(error)) from error
            self.has_events = True

    def synchronize(self) -> None:
        for index in gpus_in_use():
            torch.cuda.synchronize(index)

    def after_fork(self) -> None:
        """A forked child must not call into CUDA."""
        self._before = None

    def _traces_for(self, seen: Sequence[MemoryEvent]) -> Traces:
        """The allocator's history of the chunk that has these events."""
        traces: Traces = cuda_memory.snapshot()["device_traces"]
        if self._history_is_ours:
            cuda_memory.record_history(False)
        return traces

    def _begin_history(self) -> None:
        if not self._running:
            return
        caches = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
        if torch.cuda.get_allocator_backend() != "native" or not caches:
            self._error = (
                "CUDA is in use with an allocator that does not report to torch's profiler. Only "
                "the native caching allocator can be measured: run this test with it."
            )
            return
        try:
            # The user's own history has all that we need, and must not be cleared.
            self._history_is_ours = not cuda_memory.is_recording_history()
            self._before = cuda_memory.snapshot()["segments"]
            if self._history_is_ours:
                cuda_memory.record_history(True)
        except Exception as error:
            self._error = _UNREADABLE.format(error)


def gpus_in_use() -> list[int]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    return list(filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
