"""The memory of the simulated GPU: what is on it, and whether it has run out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_torchmem.events import Allocate, AllocatorState, Event, Free, SourceLine
from pytest_torchmem.gpus import CPU, Gpu, cublas_workspace
from pytest_torchmem.simulation.memory.caching_allocator import Block, CachingAllocator


@dataclass
class OutOfMemory:
    """Where the GPU first ran out, and how much it would have needed in all."""

    requested: int
    """The size of the first request that did not fit."""
    needed: int
    operator: str = ""
    line: SourceLine | None = None
    in_setup: bool = True
    """No step was running, so real code may well have done this on the host."""


class SimulatedGpu:
    """Passes allocations and frees through a `CachingAllocator`, and keeps its peaks."""

    def __init__(self, spec: Gpu) -> None:
        self.spec = spec
        self.is_cuda = spec is not CPU
        # A GPU that its user calls "cpu" must not share the baselines of `simulate("cpu")`.
        is_namesake = self.is_cuda and spec.name == CPU.name
        self.device = f"simulated:{spec.name}{'-gpu' if is_namesake else ''}"
        self.allocator = CachingAllocator(spec.usable)
        self.out_of_memory: OutOfMemory | None = None
        self.most_allocated = self.most_reserved = 0
        self._live: dict[int | str, tuple[int, Block]] = {}
        """By address, or for cuBLAS's workspaces by thread."""
        self._in_tensors = 0
        self._last_state: AllocatorState | None = None

    def replay(self, events: Iterable[Event]) -> Iterator[Event]:
        """The events, with the allocator's state after each one that changes it."""
        if not self.is_cuda:
            yield from events
            return
        for event in events:
            yield event
            if type(event) is Allocate:
                self._in_tensors += event.size
                self._allocate(event.address, event.size)
                yield from self.state_if_changed()
            elif type(event) is Free and event.address in self._live:
                size, block = self._live.pop(event.address)
                self._in_tensors -= size
                self.allocator.free(block)
                yield from self.state_if_changed()

    def state(self) -> list[AllocatorState]:
        overhead = self.allocator.allocated - self._in_tensors
        self._last_state = AllocatorState(self.device, overhead, self.allocator.reserved)
        return [self._last_state] if self.is_cuda else []

    def state_if_changed(self) -> list[AllocatorState]:
        before = self._last_state
        return [state for state in self.state() if state != before]

    def use_cublas(self, thread: str) -> None:
        """Each thread's first product takes a workspace, and keeps it."""
        if thread not in self._live:
            self._allocate(thread, cublas_workspace(self.spec))

    def copy_from_host(self) -> None:
        """Starts afresh, as if all that is alive had just been copied from the host."""
        self.allocator, self.out_of_memory = CachingAllocator(self.spec.usable), None
        self.reset_peaks()
        for key, (size, _) in self._live.items():
            self._allocate(key, size)

    def reset_peaks(self) -> None:
        self.most_allocated, self.most_reserved = self.allocator.allocated, self.allocator.reserved

    def _allocate(self, key: int | str, size: int) -> None:
        allocator = self.allocator
        self._live[key] = size, allocator.allocate(size)
        self.most_allocated = max(self.most_allocated, allocator.allocated)
        self.most_reserved = max(self.most_reserved, allocator.reserved)
        if allocator.is_overfull:
            self.out_of_memory = self.out_of_memory or OutOfMemory(size, 0)
            self.out_of_memory.needed = max(self.out_of_memory.needed, allocator.reserved)
