"""Kernels that add things up in several passes, and keep the partial sums in their workspace."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pytest_torchmem.simulation.memory.caching_allocator import round_up

_F32 = 4
_CHUNK = 2**16
"""The elements that one block of a ``foreach`` kernel works on."""


def embedding_backward_workspace(
    gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> list[int]:
    """Many indices are sorted, and the gradients of each summed in runs of ten."""
    count = indices.numel()
    if count <= 3072 and not by_frequency:
        return []
    distinct = min(count, rows)
    runs = count // 10 + distinct
    bookkeeping = [count] * (3 + by_frequency) + [distinct, distinct, runs]
    sums = runs * gradient.shape[-1] * max(gradient.element_size(), _F32)
    return [*(length * indices.element_size() for length in bookkeeping), sums]


def foreach_norm_workspace(tensors: Sequence[Tensor], *_: Any) -> list[int]:
    """Every tensor gets as many partial sums as the largest needs."""
    chunks = round_up(max(tensor.numel() for tensor in tensors), _CHUNK) // _CHUNK
    return [len(tensors) * chunks * max(tensors[0].element_size(), _F32)]
