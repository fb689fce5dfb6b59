"""Which bytes of device memory hold true values, and those bytes as CPU tensors."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import (
    host_memory,
    owns_its_memory,
    storage_identity,
    storage_size,
    view_like,
)
from pytest_torchmem.virtual_gpu.values import INDEX_FACTOR
from pytest_torchmem.virtual_gpu.values.hiding import hidden

_INDEX_TYPES = (torch.bool, torch.int32, torch.int64)


@dataclass(slots=True)
class _WrittenStorage:
    """A small storage in which every byte is true, or at least harmless."""

    host: Tensor
    size: int
    identity: int
    true: bool | bytearray
    """For all its bytes, or for each."""


class DeviceBytes:
    """A byte is made up until we write a true value to it, so a kernel that we miss cannot lie.

    Made-up storages are left unwritten until their values are needed, and large ones for good, so
    their pages cost nothing. Methods that say so run CPU operators, which the caller must hide.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._written: dict[int, _WrittenStorage] = {}
        self.captured: set[int] | None = None
        """While a CUDA graph is being captured: the addresses of the storages that it writes."""

    def is_small(self, tensor: Tensor) -> bool:
        """By its own elements. It may still be a view of a large storage."""
        return is_dense(tensor) and tensor.nbytes <= self._limit_of(tensor)

    def can_hold_values(self, tensor: Tensor) -> bool:
        if not self.is_small(tensor):
            return False
        if not (tensor.is_cuda and tensor.numel()):
            return True
        # FSDP frees storages under their tensors.
        return 0 < storage_size(tensor) <= self._limit_of(tensor) and owns_its_memory(tensor)

    def is_written(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def is_true(self, tensor: Tensor) -> bool:
        if not tensor.numel():
            return True
        if (storage := self._find(tensor)) is None:
            return False
        if isinstance(storage.true, bool):
            return storage.true
        return bool(hidden(lambda: _flags_of(tensor, storage).all().item()))

    def forget(self, tensor: Tensor) -> None:
        """For a new storage, which must not inherit from the last one at its address."""
        self._written.pop(address := storage_address(tensor), None)
        if self.captured is not None:
            self.captured.add(address)

    def spoil(self, tensor: Tensor, *, overwritten: bool = False) -> None:
        """For what a kernel would have changed. What it only updates keeps its harmless bytes."""
        address = storage_address(tensor)
        if self.captured is not None:
            self.captured.add(address)
        if address and tensor.is_cuda and not owns_its_memory(tensor):
            end, written = address + storage_size(tensor), list(self._written.items())
            self.spoil_storages(at for at, one in written if at < end and address < at + one.size)
        elif address in self._written:
            if overwritten and tensor.nbytes == storage_size(tensor):
                self.forget(tensor)
            else:
                self.mark(tensor, true=False)

    def spoil_storages(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            if storage := self._written.get(address):
                storage.true = False

    def mark(self, tensor: Tensor, *, true: bool) -> None:
        """Leaves the bytes as they are. Only a tensor that `on_host` has written can be true."""
        if (storage := self._find(tensor)) is None or storage.true is true:
            return
        if _covers(tensor, storage.size):
            storage.true = true
            return
        if isinstance(storage.true, bool):
            storage.true = bytearray([storage.true]) * storage.size
        hidden(lambda: _flags_of(tensor, storage).fill_(true))
        if (not true) not in storage.true:
            storage.true = true

    def write(self, tensor: Tensor, values: Tensor, *, true: bool) -> None:
        """Runs CPU operators."""
        if self.can_hold_values(tensor):
            self.on_host(tensor, to_overwrite=True).copy_(values)
            self.mark(tensor, true=true)
        else:
            self.spoil(tensor)

    def on_host(self, tensor: Tensor, *, to_overwrite: bool = False) -> Tensor:
        """The same bytes as a CPU tensor; for a view of a large storage, harmless ones.

        Runs CPU operators.
        """
        if not tensor.is_cuda:
            return tensor
        if not tensor.numel():
            return torch.empty_like(tensor, device="cpu")
        if storage := self._find(tensor):
            if storage.host.dtype is not tensor.dtype:
                storage.host = host_memory(storage_address(tensor), storage.size, tensor.dtype)
            return view_like(storage.host, tensor)
        if not self.can_hold_values(tensor):
            return _harmless(tensor.numel(), tensor.dtype).view(tensor.shape)
        storage = self._add(tensor)
        if not (to_overwrite and _covers(tensor, storage.size)):
            storage.host.copy_(_harmless(storage.host.numel(), tensor.dtype))
        return view_like(storage.host, tensor)

    def keep_bytes(self, tensor: Tensor) -> None:
        """For made-up values that the stand-in for CUDA has written. Runs CPU operators."""
        if storage_address(tensor) and self.can_hold_values(tensor) and not self.is_written(tensor):
            self._add(tensor)

    def _add(self, tensor: Tensor) -> _WrittenStorage:
        address, size = storage_address(tensor), storage_size(tensor)
        host = host_memory(address, size, tensor.dtype)
        self._written[address] = _WrittenStorage(host, size, storage_identity(tensor), False)
        return self._written[address]

    def _limit_of(self, tensor: Tensor) -> int:
        return self.limit * INDEX_FACTOR if tensor.dtype in _INDEX_TYPES else self.limit

    def _find(self, tensor: Tensor) -> _WrittenStorage | None:
        storage = self._written.get(storage_address(tensor))
        # Not every allocation is an operator's, so this may be left from an earlier storage.
        if storage is None or storage.identity != storage_identity(tensor):
            return None
        return storage if storage.size == storage_size(tensor) else None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def storage_address(tensor: Tensor) -> int:
    """Zero for a tensor without elements, or without memory of its own."""
    if not is_dense(tensor) or not (address := tensor.data_ptr()):
        return 0
    return address - int(tensor.storage_offset()) * tensor.itemsize


def _covers(tensor: Tensor, size: int) -> bool:
    """Whether it has each byte of its storage, once."""
    if tensor.nbytes != size:
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _flags_of(tensor: Tensor, storage: _WrittenStorage) -> Tensor:
    width = tensor.itemsize
    strides = [stride * width for stride in tensor.stride()]
    flags = torch.frombuffer(storage.true, dtype=torch.bool)
    return flags.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width)


def _harmless(count: int, dtype: torch.dtype) -> Tensor:
    """Zero is a valid index. Floats are positive, and differ so that routing spreads its tokens.

    They are the same each time, so a checkpoint's second run takes the path of its first.
    """
    if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1:
        return torch.zeros(count * dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
    noise = torch.empty(count, dtype=torch.float32, device="cpu")
    return noise.uniform_(0.01, 0.99, generator=torch.Generator().manual_seed(0)).to(dtype)
