"""Copies between the host and the virtual GPU, whose large tensors hold no values."""

import threading
from typing import Any

from torch import Tensor

from pytest_torchmem.programs.host_weights import kernels
from pytest_torchmem.programs.host_weights.deferral import defer, is_ordinary
from pytest_torchmem.programs.host_weights.kernels import HostKernel, to_meta
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.storages import DeferredStorages, is_packed, is_whole
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.cuda_kernels import OriginalKernel, storage_size
from pytest_torchmem.torch_compat.modes import never_compile, without_torch_function
from pytest_torchmem.virtual_gpu.device import installed_device
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes, is_dense
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments

COPY = "aten::copy_"


def copy(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    target, source = arguments["self"], arguments["src"]
    if target.is_meta:
        return kernel.run_below(keys, arguments)
    if target.is_cuda and is_ordinary(source) and kernel.storages.of(source):
        return _to_gpu(kernel, keys, arguments)
    if source.is_cuda and is_ordinary(target) and kernel.storages.of(target):
        return _from_gpu(kernel, keys, arguments)
    return kernels.write(kernel, keys, arguments)


def _to_gpu(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    storages, target, source = kernel.storages, arguments["self"], arguments["src"]
    # Unless it must not block, torch converts and packs on the host.
    allocates_nothing = _is_one_memcpy(target, source) or (
        target.shape == source.shape
        and target.is_contiguous()
        and not arguments.get("non_blocking")
    )
    if _has_no_values(storages, target):
        if allocates_nothing:
            return target
        # torch does its part on the host with operators that we defer.
        return kernel.run_below(keys, arguments | {"src": storages.new_tensor(to_meta(source))})
    is_one_of_many = storages.limit < target.nbytes <= storages.gpu_limit and is_whole(source)
    if is_one_of_many and target.is_floating_point() and allocates_nothing:
        installed_device().values.memory.spoil(target, overwritten=True)
        return target
    return kernels.compute(kernel, keys, arguments)


def _from_gpu(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    storages, target, source = kernel.storages, arguments["self"], arguments["src"]
    if not _has_no_values(storages, source):
        return kernels.compute(kernel, keys, arguments)
    if not _is_one_memcpy(target, source):
        return kernel.run_below(keys, arguments)  # Its temporaries come back here.
    storages.report_read()
    with storages.lock:
        if not defer(storages, _zero, {"tensor": target}, "tensor", overwrites=True, is_copy=True):
            unrecorded(_zero, storages.settle(target))
        elif is_whole(target) and (storage := storages.of(target)):
            storage.is_weight = True
    return target


class CopyFromGpu:
    """Stands in front of CUDA's ``copy_``, for a target on the host that is not deferred yet."""

    def __init__(self, storages: DeferredStorages) -> None:
        self._storages, self._original = storages, OriginalKernel(COPY, "CUDA")
        self._copying: set[int] = set()
        """The threads that are inside it, where a target is a temporary of torch's."""

    @never_compile
    def __call__(self, keys: object, target: Tensor, src: Any, non_blocking: bool = False) -> Any:
        arguments = {"self": target, "src": src, "non_blocking": non_blocking}
        with without_torch_function():
            if not target.is_cpu or (thread := threading.get_ident()) in self._copying:
                return self._original(keys, arguments)
            if (
                _has_no_values(self._storages, src)
                and target.shape == src.shape
                and is_ordinary(target)
                and not host_tensors.has_key(target)
                and self._storages.adopt(target)
            ):
                return target.copy_(src, non_blocking)
            self._copying.add(thread)
            try:
                return self._original(keys, arguments)
            finally:
                self._copying.remove(thread)


def _has_no_values(storages: DeferredStorages, tensor: Tensor) -> bool:
    """A large view may still be an expanded one of a small storage."""
    is_large = is_dense(tensor) and not DeviceBytes(storages.gpu_limit).is_small(tensor)
    return is_large and storage_size(tensor) >= tensor.nbytes


def _is_one_memcpy(target: Tensor, source: Tensor) -> bool:
    """Then torch allocates nothing for it."""
    if (target.dtype, target.shape) != (source.dtype, source.shape) or not is_packed(target):
        return False
    steps = zip(target.shape, target.stride(), source.stride(), strict=True)
    return all(size == 1 or first == second for size, first, second in steps)


def _zero(tensor: Tensor) -> None:
    tensor.zero_()
