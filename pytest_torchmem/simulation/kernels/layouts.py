"""The memory layouts that kernels need, and the copies that they make to get them."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from pytest_torchmem.recording.tracking.storages import size_of

CHANNELS_FIRST = torch.contiguous_format
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(tensor: Tensor) -> torch.memory_format:
    """By the order of its strides, so a slice has the layout of the whole."""
    if tensor.dim() not in _CHANNELS_LAST:
        return CHANNELS_FIRST
    strides = tensor.stride()
    spans = [size * stride for size, stride in zip(tensor.shape, strides, strict=True)]
    outwards = (1, *range(tensor.dim() - 1, 1, -1), 0)
    nested = all(0 < spans[inner] <= strides[outer] for inner, outer in pairwise(outwards))
    # Images of a single number fit both layouts.
    return _CHANNELS_LAST[tensor.dim()] if nested and spans[2] != strides[1] else CHANNELS_FIRST


def broadcast_size(*tensors: Tensor) -> int:
    shapes = (tensor.shape for tensor in tensors)
    return int(torch.broadcast_shapes(*shapes).numel())  # type: ignore[no-untyped-call]


def copied_into(layout: torch.memory_format, *tensors: Tensor) -> list[int]:
    return [size_of(t) for t in tensors if not t.is_contiguous(memory_format=layout)]


def copies_of_first(count: int) -> Callable[..., list[int]]:
    """For a kernel that makes its first ``count`` arguments contiguous."""
    return lambda *args: copied_into(CHANNELS_FIRST, *args[:count])


def image_copies(*tensors: Tensor) -> list[int]:
    """Channels may come first or last, but in a sequence only first."""
    not_last = (t for t in tensors if t.dim() == 3 or t.stride(1) != 1 or 0 in t.stride())
    return copied_into(CHANNELS_FIRST, *not_last)


def matmul_copies(left: Tensor, right: Tensor, *_: object) -> list[int]:
    """BLAS takes rows or columns, at any distance that does not make them overlap."""
    copied = []
    for tensor in (left, right):
        (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
        by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
        by_columns = (down == 1 or rows == 1) and (across >= rows or columns == 1)
        copied += [] if by_rows or by_columns else [size_of(tensor)]
    return copied


def addmm_copies(addend: Tensor, left: Tensor, right: Tensor, *_: object) -> list[int]:
    return matmul_copies(left, right)
