"""Finds the storages behind tensors."""

import weakref
from collections.abc import Iterable
from functools import partial

import torch

from pytest_torchmem import notes
from pytest_torchmem.events import Emit, Storage, StorageDied
from pytest_torchmem.recording.devices.supported import supported_name
from pytest_torchmem.torch_compat.modes import never_compile
from pytest_torchmem.torch_compat.tensors import coo_parts, mkldnn_extent, subclass_parts, unwrap

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class StorageTracker:
    """Gives each live storage one `Storage`, and reports when it is freed. It keeps none alive."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._watched: dict[int, tuple[Storage, object]] = {}

    def storages_of(self, tensors: Iterable[torch.Tensor]) -> tuple[Storage, ...]:
        found = []
        waiting = list(tensors)
        while waiting:
            tensor = waiting.pop()
            if storage := self._unchanged(tensor):
                found.append(storage)
            elif parts := _parts(tensor := unwrap(tensor)):
                waiting += parts
            elif storage := self._storage_of(tensor):
                found.append(storage)
        return tuple(found)

    def is_watched(self, tensor: torch.Tensor) -> bool:
        parts = list(_parts(tensor))
        return all(map(self.is_watched, parts)) if parts else self._unchanged(tensor) is not None

    def resized(self, tensor: torch.Tensor) -> None:
        """Call this when the tensor's storage has just been resized in place."""
        for part in _parts(tensor):
            self.resized(part)
        if (key := id(tensor.untyped_storage())) in self._watched:
            known, _ = self._watched[key]
            if known.size != tensor.untyped_storage().nbytes():
                self._expire(key, None)

    def close(self) -> None:
        self._watched.clear()

    def _unchanged(self, tensor: torch.Tensor) -> Storage | None:
        """A fast path, since most scans find the same storages as the last one."""
        if not self._watched or type(tensor) not in PLAIN_TYPES:
            return None
        try:
            owner = tensor.untyped_storage()
            known, _ = self._watched[id(owner)]
        except (RuntimeError, KeyError):
            return None
        return known if (known.address, known.size) == (owner.data_ptr(), owner.nbytes()) else None

    def _storage_of(self, tensor: torch.Tensor) -> Storage | None:
        owner: torch.Tensor | torch.UntypedStorage
        supported_name(tensor.device)
        try:
            if tensor.is_mkldnn:
                owner, (address, size) = tensor, mkldnn_extent(tensor)
            else:
                owner = tensor.untyped_storage()
                if owner.device.type == "meta":
                    self._emit(notes.META_TENSORS)
                    return None
                address, size = owner.data_ptr(), owner.nbytes()
        except RuntimeError:
            self._emit(notes.UNREADABLE_STORAGE)
            return None
        key = id(owner)
        if key in self._watched:
            known, _ = self._watched[key]
            if known.address == address and known.size == size:
                return known
            self._emit(notes.RESIZED_STORAGE)
            self._expire(key, None)
        if not size:
            return None
        storage = Storage(str(owner.device), address, size)
        self._watched[key] = storage, weakref.ref(owner, partial(self._expire, key))
        return storage

    @never_compile
    def _expire(self, key: int, _reference: object) -> None:
        self._emit(StorageDied(self._watched.pop(key)[0]))


def size_of(tensor: torch.Tensor) -> int:
    """The bytes of its elements, whatever the layout."""
    parts = list(_parts(tensor))
    return sum(map(size_of, parts)) if parts else tensor.numel() * tensor.element_size()


def _parts(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    """The tensors that a sparse or wrapper tensor is made of; none for a plain one."""
    if (parts := subclass_parts(tensor)) is not None:
        return parts
    layout = tensor.layout
    if layout is torch.strided:
        return ()
    if layout is torch.sparse_coo:
        return coo_parts(tensor)
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()
    return ()
