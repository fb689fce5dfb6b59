"""Indexing, rolling, scans and masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, broadcast_size, copied_into


def roll_results(data: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    return torch.empty_like(data.roll(shifts, list(dims)), memory_format=CHANNELS_FIRST)


def roll_copies(data: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> list[int]:
    """It rolls one axis at a time, and keeps each result until the end."""
    return [size_of(data)] * (len(dims) - 1) or copied_into(CHANNELS_FIRST, data)


def cumprod_backward(gpu: Gpu, gradient: Tensor, data: Tensor, dim: int, output: Tensor) -> Any:
    """As for an input without zeros. On fake tensors, torch takes a way that suits any values."""
    if data.numel() <= 1 or data.shape[dim] == 1 or data.is_complex():
        return NotImplemented
    product, _is_zero = output * gradient, data == 0
    flipped = product.flip(dim)
    summed = flipped.cumsum(dim)
    sums = summed.flip(dim)
    del flipped, summed
    return sums / data


def one_hot(gpu: Gpu, classes: Tensor, count: int = -1) -> Any:
    """On fake tensors, torch compares with every class and then widens the result."""
    if count < 1 or classes.dtype is not torch.int64:
        return NotImplemented
    return classes.new_zeros(*classes.shape, count).scatter_(-1, classes.unsqueeze(-1), 1)


def isclose(gpu: Gpu, left: Tensor, right: Tensor, *options: Any) -> Any:
    """For exact equality with ``equal_nan``. On fake tensors, torch takes one mask more."""
    if options != (0, 0, True) or left.shape != right.shape or not left.is_floating_point():
        return NotImplemented
    return (left == right).bitwise_or_(left.isnan().bitwise_and_(right.isnan()))


def masked_scatter_workspace(data: Tensor, mask: Tensor, source: Tensor) -> list[int]:
    """The mask at its full size, and its running sum."""
    count = broadcast_size(data, mask)
    is_ready = mask.is_contiguous() and mask.numel() == count
    return [count * torch.int64.itemsize, 0 if is_ready else count]


def index_copies(data: Tensor, indices: Sequence[Tensor | None], *_: Any) -> list[int]:
    """Indices that are broadcast to one shape are written out, unless their strides match."""
    given = [index for index in indices if index is not None]
    if len(given) < 2 or any(index.dtype is torch.bool for index in given):
        return []
    given = torch.broadcast_tensors(*given)  # type: ignore[no-untyped-call]
    if len({index.stride() for index in given}) == 1:
        return []
    return [index.nbytes for index in given if not index.is_contiguous()]
