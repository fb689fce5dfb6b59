"""Which bytes of device memory hold true values, and those bytes as CPU tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import (
    host_memory,
    storage_identity,
    storage_size,
    view_like,
)
from pytest_torchmem.virtual_gpu.values import INDEX_FACTOR

_INDEX_TYPES = (torch.bool, torch.int32, torch.int64)


@dataclass(slots=True)
class _WrittenStorage:
    """A small storage in which every byte is true, or at least harmless."""

    identity: int
    size: int
    true: bool | bytearray
    """For all its bytes, or for each."""


class DeviceBytes:
    """A byte is made up until we write a true value to it, so a kernel that we miss cannot lie.

    Made-up storages are left unwritten until their values are needed, and large ones for good, so
    their pages cost nothing. Methods that say so run CPU operators, which the caller must hide.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._written: dict[int, _WrittenStorage] = {}

    def is_small(self, tensor: Tensor) -> bool:
        """By its own elements. It may still be a view of a large storage."""
        return tensor.layout is torch.strided and tensor.nbytes <= self._limit_of(tensor)

    def can_hold_values(self, tensor: Tensor) -> bool:
        if not self.is_small(tensor):
            return False
        size = storage_size(tensor)
        # FSDP frees storages under their tensors.
        return not tensor.numel() or 0 < size <= self._limit_of(tensor)

    def is_written(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def is_true(self, tensor: Tensor) -> bool:
        if not tensor.numel():
            return True
        if (storage := self._find(tensor)) is None:
            return False
        if isinstance(storage.true, bool):
            return storage.true
        return all(storage.true.find(0, start, end) < 0 for start, end in _runs(tensor))

    def forget(self, tensor: Tensor) -> None:
        """For a new storage, which must not inherit from the last one at its address."""
        self._written.pop(storage_address(tensor), None)

    def mark(self, tensor: Tensor, *, true: bool) -> None:
        """Leaves the bytes as they are. Only a tensor that `on_host` has written can be true."""
        if (storage := self._find(tensor)) is None or storage.true is true:
            return
        if _covers(tensor, storage.size):
            storage.true = true
            return
        flags = storage.true
        if isinstance(flags, bool):
            flags = bytearray([flags]) * storage.size
        for start, end in _runs(tensor):
            flags[start:end] = bytes([true]) * (end - start)
        storage.true = flags if (not true) in flags else true

    def on_host(self, tensor: Tensor, *, to_overwrite: bool = False) -> Tensor:
        """The same bytes as a CPU tensor; for a view of a large storage, harmless ones.

        Runs CPU operators.
        """
        if not tensor.numel():
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        storage = self._find(tensor)
        if storage is None and not self.can_hold_values(tensor):
            return _harmless(tensor.numel(), tensor.dtype).view(tensor.shape)
        address, size = storage_address(tensor), storage_size(tensor)
        flat = host_memory(address, size, tensor.dtype)
        if storage is None:
            self._written[address] = _WrittenStorage(storage_identity(tensor), size, False)
            if not (to_overwrite and _covers(tensor, size)):
                flat.copy_(_harmless(flat.numel(), flat.dtype))
        return view_like(flat, tensor)

    def _limit_of(self, tensor: Tensor) -> int:
        return self._limit * INDEX_FACTOR if tensor.dtype in _INDEX_TYPES else self._limit

    def _find(self, tensor: Tensor) -> _WrittenStorage | None:
        storage = self._written.get(storage_address(tensor))
        # Not every allocation is an operator's, so this may be left from an earlier storage.
        if storage is None or storage.identity != storage_identity(tensor):
            return None
        return storage if storage.size == storage_size(tensor) else None


def storage_address(tensor: Tensor) -> int:
    """Zero for a tensor without elements, or without memory of its own."""
    if tensor.layout is not torch.strided or not (address := tensor.data_ptr()):
        return 0
    return address - int(tensor.storage_offset()) * tensor.itemsize


def _covers(tensor: Tensor, size: int) -> bool:
    return tensor.nbytes == size and (tensor.is_contiguous() or _runs(tensor) == [(0, size)])


def _runs(tensor: Tensor) -> list[tuple[int, int]]:
    """The start and the end of each unbroken run of its bytes in its storage."""
    length, starts = 1, [int(tensor.storage_offset())]
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride <= length:
            length += stride * (size - 1)
        elif size > 1:
            starts = [start + stride * step for step in range(size) for start in starts]
    width = tensor.itemsize
    return [(start * width, (start + length) * width) for start in starts]


def _harmless(count: int, dtype: torch.dtype) -> Tensor:
    """Zero is a valid index. Floats are positive, and differ so that routing spreads its tokens.

    They are the same each time, so a checkpoint's second run takes the path of its first.
    """
    if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1:
        return torch.zeros(count * dtype.itemsize, dtype=torch.uint8).view(dtype)
    noise = torch.empty(count, dtype=torch.float32)
    return noise.uniform_(0.01, 0.99, generator=torch.Generator().manual_seed(0)).to(dtype)
