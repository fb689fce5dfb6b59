"""Grouped matrix products. After aten/src/ATen/native/GroupedMMUtils.h."""

from typing import Any

from torch import Tensor

from pytest_torchmem.simulation.memory.caching_allocator import round_up

_ROW_ALIGNMENT = 16


def grouped_results(left: Tensor, right: Tensor, offsets: Any = None, *rest: Any) -> Tensor:
    """Fake tensors take only bf16, but the kernels fall back to one product for each group."""
    if left.dtype != right.dtype or (left.dim() + right.dim() < 6) == (offsets is None):
        raise RuntimeError("a grouped product takes one dtype, and offsets if an input is 2-D.")
    count = len(left if offsets is None else offsets)
    groups = [count] if left.dim() == right.dim() else []
    rows, columns = left.shape[-2], right.shape[-1]
    padded = round_up(columns, _ROW_ALIGNMENT // left.element_size())
    strides = [rows * padded] * len(groups) + [padded, 1]
    return left.new_empty_strided([*groups, rows, columns], strides)
