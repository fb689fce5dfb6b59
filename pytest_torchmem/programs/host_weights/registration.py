"""Decides what each operator does with a tensor that has our dispatch key."""

import re
from functools import cache, partial
from typing import Any

from torch import Tensor, UntypedStorage

from pytest_torchmem.programs.host_weights import kernels, transfers
from pytest_torchmem.programs.host_weights.kernels import HostHandler, HostKernel
from pytest_torchmem.programs.host_weights.storages import DeferredStorages
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.cuda_kernels import (
    OriginalKernel,
    override_kernels,
    returns_a_view,
    schema_of,
)
from pytest_torchmem.torch_compat.dispatcher import OpOverload, registered_for
from pytest_torchmem.torch_compat.modes import never_compile, without_torch_function
from pytest_torchmem.virtual_gpu.values.cpu_kernels import map_arguments
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments, with_number_tensors

_SET_STORAGE = "aten::set_.source_Storage_storage_offset"
_HANDLERS: dict[str, HostHandler] = {
    transfers.COPY: transfers.copy,
    "aten::_pin_memory": kernels.pin,
    "aten::cat": kernels.concatenate,
    "aten::cat.out": kernels.concatenate,
    "aten::empty_like": kernels.allocate,
    "aten::new_empty": kernels.allocate,
    "aten::new_empty_strided": kernels.allocate,
    **dict.fromkeys(("aten::zero_", "aten::fill_.Scalar", "aten::fill_.Tensor"), kernels.write),
    **dict.fromkeys(("aten::uniform_", "aten::normal_", "aten::bernoulli_.float"), kernels.write),
}
# These touch no values, or only through other operators.
_PASS_ON = re.compile(
    r"aten::(set_|is_set_to|is_pinned|is_same_size|sym_\w+|_unsafe_view|unsafe_split\w*|lift"
    r"|clone|_to_copy|copy|_?stack|repeat|constant_pad_nd|(_chunk_cat|split_with_sizes_copy)"
    r"|(zeros|ones|full|rand|randn)_like|new_(zeros|ones|full)|_foreach_(copy|zero)_)(\.\w+)?"
)
_SPARSE = re.compile(r"aten::\w*(mm|mv|add|sub|mul|mask|with_dims_and_tensors|solve)\w*(\.\w+)?")


def register_kernels(storages: DeferredStorages) -> None:
    """An operator without a kernel for the key gets its composite one, or else the fallback."""
    on_cpu = set(registered_for("CPU"))
    structured = set(registered_for("CompositeExplicitAutogradNonFunctional"))
    composite = set(registered_for("CompositeExplicitAutograd"))
    # A kernel for one of these would make its gradient ambiguous for sparse tensors.
    implicit = set(registered_for("CompositeImplicitAutograd"))
    handlers, skipped = dict(_HANDLERS), []
    for name in (on_cpu | structured | composite) - implicit - handlers.keys():
        if not name.startswith("aten::"):
            handlers[name] = kernels.compute
        elif returns_a_view(name) or _PASS_ON.fullmatch(name):
            skipped.append(name)
        elif not host_tensors.is_pointwise(name):
            handlers[name] = kernels.compute
        elif len(schema_of(name).written) == 1:
            handlers[name] = kernels.write
        elif name not in structured:
            handlers[name] = kernels.compute
        # Any other has a composite kernel, which allocates the result and calls the `out` variant.
    host_tensors.skip_key(on_cpu.intersection(skipped))
    ours = {name: HostKernel(storages, name, handler) for name, handler in handlers.items()}
    override_kernels(host_tensors.KEY, ours)
    host_tensors.set_fallback(partial(_fallback, storages))
    override_kernels("CPU", {_SET_STORAGE: _SetStorage(storages)})
    for key in ("SparseCPU", "SparseCsrCPU"):
        names = filter(_SPARSE.fullmatch, registered_for(key))
        handler = {name: partial(_before_sparse, OriginalKernel(name, key)) for name in names}
        override_kernels(key, {name: HostKernel(storages, name, handler[name]) for name in handler})


@never_compile
def _fallback(
    storages: DeferredStorages, operator: OpOverload, /, *args: Any, **kwargs: Any
) -> Any:
    return _kernel_of(storages, host_tensors.full_name(operator))(None, *args, **kwargs)


@cache
def _kernel_of(storages: DeferredStorages, name: str) -> HostKernel:
    return HostKernel(storages, name, kernels.compute)


def _before_sparse(
    original: OriginalKernel, kernel: HostKernel, keys: object, arguments: NamedArguments
) -> Any:
    """The keys of sparse tensors come before ours, and their kernels read dense operands."""
    arguments = map_arguments(kernel.storages.settle, arguments)
    return original(keys, with_number_tensors(kernel.operator, arguments))


class _SetStorage:
    """Gives the key to each tensor that is made over a deferred storage, as in ``torch.load``."""

    def __init__(self, storages: DeferredStorages) -> None:
        self._storages, self._original = storages, OriginalKernel(_SET_STORAGE, "CPU")

    @never_compile
    def __call__(self, keys: object, tensor: Tensor, source: UntypedStorage, *view: Any) -> Tensor:
        given = dict(zip(("storage_offset", "size", "stride"), view, strict=False))
        with without_torch_function():
            self._original(keys, {"self": tensor, "source": source, **given})
            host_tensors.set_key(tensor, self._storages.is_deferred(source.data_ptr()))
        return tensor
