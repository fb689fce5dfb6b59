"""Copies between the host and the virtual GPU, whose large tensors hold no values."""

from typing import Any

from torch import Tensor

from pytest_torchmem.programs.host_weights import kernels
from pytest_torchmem.programs.host_weights.deferral import defer, is_ordinary
from pytest_torchmem.programs.host_weights.kernels import HostKernel
from pytest_torchmem.programs.host_weights.storages import DeferredStorages, is_packed, is_whole
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.cuda_kernels import OriginalKernel, storage_size
from pytest_torchmem.torch_compat.modes import never_compile, without_torch_function
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes, is_dense
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments

COPY = "aten::copy_"


def copy(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    """Where torch converts or packs a tensor on the way, it does so with operators that we defer."""
    storages, target, source = kernel.storages, arguments["self"], arguments["src"]
    if target.is_meta:
        return host_tensors.below_key(kernel.operator.schema.operator, keys, arguments)
    on_gpu, on_host = (target, source) if target.is_cuda else (source, target)
    if not on_gpu.is_cuda:
        return kernels.write(kernel, keys, arguments)
    if not (is_ordinary(on_host) and _has_no_values(storages, on_gpu) and storages.of(on_host)):
        return kernels.compute(kernel, keys, arguments)
    if not _is_one_memcpy(target, source):
        if target.is_cuda:  # Should torch read it after all, it reads no file.
            arguments = arguments | {"src": storages.new_tensor(kernels.to_meta(source))}
        return host_tensors.below_key(kernel.operator.schema.operator, keys, arguments)
    if source.is_cuda:
        storages.report_read()
        with storages.lock:
            if not defer(
                storages, _zero, {"tensor": target}, "tensor", overwrites=True, is_copy=True
            ):
                _zero(storages.settle(target))
            elif is_whole(target) and (storage := storages.of(target)):
                storage.is_weight = True
    return target


class CopyFromGpu:
    """Stands in front of CUDA's ``copy_``, for a target on the host that is not deferred yet."""

    def __init__(self, storages: DeferredStorages) -> None:
        self._storages, self._original = storages, OriginalKernel(COPY, "CUDA")

    @never_compile
    def __call__(
        self, keys: object, target: Tensor, source: Any, non_blocking: bool = False
    ) -> Any:
        with without_torch_function():
            if (
                target.is_cpu
                and is_ordinary(target)
                and not host_tensors.has_key(target)
                and target.shape == source.shape
                and _has_no_values(self._storages, source)
                and self._storages.adopt(target)
            ):
                return target.copy_(source, non_blocking)
            return self._original(
                keys, {"self": target, "src": source, "non_blocking": non_blocking}
            )


def _has_no_values(storages: DeferredStorages, tensor: Tensor) -> bool:
    """A large view may still be an expanded one of a small storage."""
    is_large = is_dense(tensor) and not DeviceBytes(storages.limit).is_small(tensor)
    return is_large and storage_size(tensor) >= tensor.nbytes


def _is_one_memcpy(target: Tensor, source: Tensor) -> bool:
    """Then torch allocates nothing for it."""
    if (target.dtype, target.shape) != (source.dtype, source.shape) or not is_packed(target):
        return False
    steps = zip(target.shape, target.stride(), source.stride(), strict=True)
    return all(size == 1 or first == second for size, first, second in steps)


def _zero(tensor: Tensor) -> None:
    tensor.zero_()
