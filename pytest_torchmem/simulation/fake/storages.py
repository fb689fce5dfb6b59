"""The memory that fake tensors would take if they were real."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from pytest_torchmem.events import Allocate, Emit, End, Free, Operator, Storage
from pytest_torchmem.recording.tracking.storages import StorageTracker
from pytest_torchmem.torch_compat.modes import device_of


class FakeStorages(StorageTracker):
    """Takes the allocator's place: gives storages addresses, and emits allocations and frees.

    What no operator has allocated is on the host. The rest is on ``device``.
    """

    def __init__(self, emit: Emit, device: str = "cpu") -> None:
        super().__init__(emit)
        self.device = device
        self._addresses = itertools.count(1)
        self._live: dict[int, tuple[Storage, object]] = {}
        self._allocating = False
        self.made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def allocate(self, results: Iterable[torch.Tensor]) -> None:
        """Whatever is new in an operator's results, it has allocated."""
        with self._counting_as_allocated():
            self.storages_of(results)

    def reallocate(self, owner: torch.UntypedStorage) -> None:
        """For a storage that was resized with no operator."""
        with self._counting_as_allocated():
            self._update(owner)

    def resized(self, tensor: torch.Tensor) -> None:
        """Nothing to do: the patched ``resize_`` has called `reallocate`."""

    def allocate_temporaries(self, copies: Iterable[int], workspace: Iterable[int]) -> None:
        """A kernel's temporaries, all alive at once. Copies come from an operator inside it."""
        blocks: list[Allocate] = []
        for sizes, maker in ((copies, "aten::clone"), (workspace, "aten::empty")):
            for size in filter(None, sizes):
                blocks.append(Allocate(self.device, next(self._addresses), size))
                self._emit(Operator(maker), blocks[-1], End())
        for block in blocks:
            self._emit(Free(block.device, block.address))

    def close(self) -> None:
        self._live.clear()

    @contextmanager
    def _counting_as_allocated(self) -> Iterator[None]:
        self._allocating = True
        try:
            yield
        finally:
            self._allocating = False

    def _storage_of(self, tensor: torch.Tensor) -> Storage | None:
        if device_of(tensor).type == "meta":
            return None
        return self._update(tensor.untyped_storage())

    def _update(self, owner: torch.UntypedStorage) -> Storage | None:
        key, size = id(owner), owner.nbytes()
        known, _ = self._live.get(key, (None, None))
        if known is not None and known.size == size:
            return known
        device = self.device if self._allocating else "cpu"
        storage = Storage(device, next(self._addresses), size) if size else None
        if storage is not None and self._allocating:
            self.made.add(owner)
            self._emit(Allocate(storage.device, storage.address, size))
        # A storage that is resized lets go of its old block once it has the new one.
        if known is not None:
            self._free(key, None)
        if storage is not None:
            self._live[key] = storage, weakref.ref(owner, partial(self._free, key))
        return storage

    def _free(self, key: int, _reference: object) -> None:
        storage, _ = self._live.pop(key)
        self._emit(Free(storage.device, storage.address))
