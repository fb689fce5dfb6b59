"""Which storages of the host are deferred, and what happens when their values are needed.

Every tensor of a deferred storage has our dispatch key, so its operators come to `kernels.py`.
Other tensors do not have it, and cost nothing more than they do without us.
"""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.utils.data import get_worker_info

from pytest_torchmem.programs.host_weights.history import Geometry, History
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.pages import FilePlace, Pages, is_touched
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.cuda_kernels import storage_size
from pytest_torchmem.virtual_gpu.values.device_bytes import storage_address

WEIGHTS_COMPUTED = 2 * 2**30
"""Code that reads weights on the host gets true values until they have cost this much memory."""
DATA_SHARED = 4 * 2**30
"""Up to so much deferred data is computed before a fork. More is probably weights after all."""


@dataclass(eq=False)
class DeferredStorage:
    """A storage whose pages nothing has touched. Its values are those of its history."""

    pages: "weakref.ref[Pages]"
    history: History
    is_weight: bool = False
    """Whether it is a parameter's, is computed from one, or came from the GPU."""


class DeferredStorages:
    """The state that all parts share. Hold `lock` from finding a storage to changing it."""

    def __init__(self, limit: int, report_read: Callable[[], None]) -> None:
        self.gpu_limit, self.report_read = limit, report_read
        self.limit = limit
        """Larger tensors are deferred. It is lowered for a model of very many smaller ones."""
        self.before_first: Callable[[], None] | None = None
        """Registers the kernels, which a program without large tensors is spared."""
        self.exported: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """The storages that DLPack has handed out, whose memory has to stay where it is."""
        self.lock = threading.RLock()
        self._by_address: dict[int, DeferredStorage] = {}
        self._weights_left = WEIGHTS_COMPUTED
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=lambda: self.lock.release(),
            after_in_child=lambda: setattr(self, "lock", threading.RLock()),
        )

    def is_worth_deferring(self, size: int) -> bool:
        """What a DataLoader's worker makes is about to be read."""
        return size > self.limit and get_worker_info() is None

    def new_storage(self, size: int, place: FilePlace | None = None) -> UntypedStorage:
        storage = host_tensors.host_storage(0)
        self._give_pages(storage, size, place, pinned=False)
        return storage

    def new_tensor(self, like: Tensor, *, pinned: bool = False) -> Tensor:
        """Zeros, with the shape and the strides of a tensor on the meta device."""

        def make() -> Tensor:
            storage = host_tensors.host_storage(0)
            self._give_pages(storage, like.untyped_storage().nbytes(), None, pinned=pinned)
            empty = torch.empty(0, dtype=like.dtype, device="cpu")
            return empty.set_(storage, 0, like.shape, like.stride())

        return unrecorded(make)

    def adopt(self, tensor: Tensor) -> DeferredStorage | None:
        """Makes an ordinary tensor, whose values nobody needs, a deferred one of zeros."""
        if not (
            self.is_worth_deferring(tensor.nbytes)
            and is_whole(tensor)
            and host_tensors.is_only_view(tensor)
            and tensor.untyped_storage() not in self.exported
            and tensor.untyped_storage().resizable()  # Not if numpy or another process shares it.
        ):
            return None
        pinned = unrecorded(tensor.is_pinned)
        storage = self._give_pages(tensor.untyped_storage(), tensor.nbytes, None, pinned=pinned)
        host_tensors.set_key(tensor, True)
        return storage

    def is_deferred(self, address: int) -> bool:
        return address in self._by_address

    def at(self, address: int) -> DeferredStorage | None:
        if (storage := self._by_address.get(address)) and self._was_bypassed(storage):
            del self._by_address[address]
            return None
        return storage

    def of(self, tensor: Tensor) -> DeferredStorage | None:
        return self.at(storage_address(tensor)) if host_tensors.has_key(tensor) else None

    def rewrite(self, storage: DeferredStorage, history: History) -> None:
        pages = _pages_of(storage)
        if pages.is_file and history.place is None:
            pages.clear()
        storage.history = history

    def settle_at(self, address: int) -> None:
        """Does the deferred work. The storage is an ordinary one from then on."""
        with self.lock:
            if storage := self.at(address):
                if not self._can_afford(storage):
                    self.report_read()
                    self.rewrite(storage, History(storage.history.size))
                self._weights_left -= storage.history.cost if storage.is_weight else 0
                unrecorded(storage.history.replay, _pages_of(storage))
                del self._by_address[address]

    def settle(self, tensor: Tensor) -> Tensor:
        if host_tensors.has_key(tensor):
            self.settle_at(storage_address(tensor))
            host_tensors.set_key(tensor, False)
            # Or each sample of a dataset would come back here.
            base = host_tensors.base_of(tensor)
            if base is not None and not self.is_deferred(storage_address(base)):
                host_tensors.set_key(base, False)
        return tensor

    def for_reading(self, tensor: Tensor) -> Tensor:
        """An ordinary tensor. Weights that are zeros, or would cost too much, stay deferred."""
        with self.lock:
            storage = self.of(tensor)
            if not storage or not storage.is_weight:
                return self.settle(tensor)
            if not self._can_afford(storage):
                self.report_read()
            elif not storage.history.is_blank:
                return self.settle(tensor)
            return unrecorded(Geometry.of(tensor).on, Pages(storage.history.size))

    def check_all(self) -> None:
        """Reports the reads that went past us, and that no later use of a tensor has shown."""
        with self.lock:
            for address in list(self._by_address):
                self.at(address)

    def _before_fork(self) -> None:
        """Otherwise each worker of a DataLoader would compute a copy of the dataset."""
        self.lock.acquire()
        data = {
            address: (storage.history.size, storage.pages())  # That keeps them mapped.
            for address, storage in self._by_address.copy().items()
            if storage.history.calls and not storage.is_weight
        }
        if sum(size for size, _ in data.values()) <= DATA_SHARED:
            for address in data:
                self.settle_at(address)

    def _can_afford(self, storage: DeferredStorage) -> bool:
        is_limited = storage.is_weight and get_worker_info() is None
        return not is_limited or storage.history.cost <= self._weights_left

    def _give_pages(
        self, storage: UntypedStorage, size: int, place: FilePlace | None, *, pinned: bool
    ) -> DeferredStorage:
        with self.lock:
            if prepare := self.before_first:
                self.before_first = None
                prepare()
        pages = Pages(size, place)
        # Finalizers run in the reverse of this order, so the pages are still there for this one.
        weakref.finalize(pages, self._release, pages.address).atexit = False
        if pinned:
            pages.pin()
        host_tensors.swap_memory(storage, unrecorded(pages.tensor).untyped_storage())
        deferred = DeferredStorage(weakref.ref(pages), History(size, place))
        self._by_address[pages.address] = deferred
        return deferred

    def _was_bypassed(self, storage: DeferredStorage) -> bool:
        """Whether code has used ``data_ptr()``. What it left in the pages is all that we have."""
        pages = storage.pages()
        if pages is None or pages.is_file or not is_touched(pages.address, pages.size):
            return False
        if storage.history.calls:
            self.report_read()
        return True

    def _release(self, address: int) -> None:
        storage = self._by_address.pop(address, None)
        history = storage and storage.history
        if history and history.calls and not history.place and is_touched(address, history.size):
            self.report_read()


def _pages_of(storage: DeferredStorage) -> Pages:
    pages = storage.pages()
    assert pages is not None  # The caller holds one of its tensors.
    return pages


def is_whole(tensor: Tensor) -> bool:
    """Whether it has each byte of its storage, once."""
    return tensor.nbytes == storage_size(tensor) and is_packed(tensor)


def is_packed(tensor: Tensor) -> bool:
    """Whether its elements lie side by side, in any order."""
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True
