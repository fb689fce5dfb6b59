"""The memory that fake tensors would take if they were real."""

import itertools
import weakref
from collections.abc import Iterable
from functools import partial

import torch

from pytest_torchmem.events import Allocate, Emit, End, Free, Operator, Storage
from pytest_torchmem.recording.tracking.storages import StorageTracker
from pytest_torchmem.torch_compat.modes import device_of


class FakeStorages(StorageTracker):
    """Takes the allocator's place: gives storages addresses, and emits allocations and frees.

    What an operator allocates is on ``device``, and in ``allocated`` while it lives. Anything else
    is on the host.
    """

    def __init__(self, emit: Emit, device: str = "cpu") -> None:
        super().__init__(emit)
        self.device = device
        self._addresses = itertools.count(1)
        self._live: dict[int, tuple[Storage, object]] = {}
        self._allocating = False
        self.allocated: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def allocate(self, results: Iterable[torch.Tensor]) -> None:
        """Whatever is new in an operator's results, it has allocated."""
        self._allocating = True
        try:
            self.storages_of(results)
        finally:
            self._allocating = False

    def resized(self, tensor: torch.Tensor) -> None:
        """Nothing to do: the patched ``resize_`` has called `update`."""

    def allocate_temporaries(self, copies: Iterable[int], workspace: Iterable[int]) -> None:
        """A kernel's temporaries, all alive at once. Copies count as tensors, not as workspace."""
        blocks: list[Allocate] = []
        for sizes, operator in ((copies, "aten::clone"), (workspace, "aten::empty")):
            for size in filter(None, sizes):
                blocks.append(Allocate(self.device, next(self._addresses), size))
                self._emit(Operator(operator), blocks[-1], End())
        for block in blocks:
            self._emit(Free(block.device, block.address))

    def close(self) -> None:
        self._live.clear()

    def _storage_of(self, tensor: torch.Tensor) -> Storage | None:
        if device_of(tensor).type == "meta":
            return None
        return self.update(tensor.untyped_storage(), allocating=self._allocating)

    def update(self, owner: torch.UntypedStorage, *, allocating: bool) -> Storage | None:
        """Its `Storage`, which is a new one if it is unknown or has been resized."""
        key, size = id(owner), owner.nbytes()
        known, _ = self._live.get(key, (None, None))
        if known is not None and known.size == size:
            return known
        device = self.device if allocating else "cpu"
        storage = Storage(device, next(self._addresses), size) if size else None
        if storage is not None and allocating:
            self.allocated.add(owner)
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
