"""Sparse, nested and quantized tensors: their operators' results are made up.

Their kernels often add to a tensor of zeros, which would otherwise pass for a true result.
"""

import re
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import stored_elements
from pytest_torchmem.torch_compat.tensors import coo_parts
from pytest_torchmem.virtual_gpu.values.device_bytes import storage_address
from pytest_torchmem.virtual_gpu.values.hiding import hidden
from pytest_torchmem.virtual_gpu.values.kernels import KernelHandler, ValueKernel
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments, tensors_in

KEYS = ("SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA")
# These only ask about a tensor, or build one with ordinary operators.
_NO_ARITHMETIC = re.compile(
    r"aten::(_?(sparse_|dense_)?dim|_nnz|is_|_coalesced_|_sparse_coo_tensor|_nested_tensor_s|q_"
    r"|qscheme|empty|clone|copy_|_to_copy|(sparse_)?resize|set_|record_stream|_fused_sdp)|c10d::"
)


def handler_of(name: str) -> KernelHandler | None:
    if name == "aten::_coalesce":
        return _coalesce
    return None if _NO_ARITHMETIC.match(name) else _make_up


def _make_up(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    call, memory = kernel.operator.call(arguments), kernel.values.memory
    returned = kernel.run_original(keys, arguments)
    read = [tensor for tensor in call.read if all(tensor is not one for one in call.written)]
    unchanged = set(map(storage_address, hidden(_parts, read)))
    for part in hidden(_parts, [*call.written, *tensors_in([returned])]):
        if storage_address(part) not in unchanged:
            memory.spoil(part)
    counts = hidden(_counts, call.read)
    # Any other count has come from a kernel that did not run.
    if counts and set(hidden(_counts, tensors_in([returned]))) - {*counts, sum(counts)}:
        kernel.values.report_read()
    return returned


def _counts(tensors: list[Tensor]) -> list[int]:
    return [stored_elements(one) for one in tensors if one.layout is not torch.strided]


def _coalesce(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """The original would take its count from bytes that no kernel wrote, so it cannot run."""
    tensor = arguments["self"]
    indices, values = coo_parts(tensor)
    if len(values) < 2 or not len(indices):
        return kernel.run_original(keys, arguments)
    indices, places = torch.unique(indices, dim=1, return_inverse=True)
    sums = torch.zeros_like(values).index_add_(0, places, values)[: indices.shape[1]]
    return torch.sparse_coo_tensor(
        indices, sums, tensor.shape, is_coalesced=True, check_invariants=False
    )


def _parts(tensors: list[Tensor]) -> list[Tensor]:
    parts: list[Tensor] = []
    for tensor in tensors:
        if tensor.is_sparse:
            parts += coo_parts(tensor)
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts += tensor.crow_indices(), tensor.col_indices(), tensor.values()
        elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts += tensor.ccol_indices(), tensor.row_indices(), tensor.values()
        else:
            parts.append(tensor.values() if tensor.is_nested else tensor)
    return parts
