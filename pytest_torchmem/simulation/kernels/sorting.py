"""Sorting, and the kernels that sort. After aten/src/ATen/native/cuda/SortStable.cu."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, broadcast_size, copied_into

_INDEX = 8
_SORTED_IN_PLACE = 4096
"""Rows of up to this length are sorted with no temporaries."""


def _radix_sort(count: int, itemsize: int) -> list[int]:
    """The indices to start from, and CUB's second copy of the keys and the indices."""
    return [count * _INDEX, count * (itemsize + _INDEX)]


def _sort(data: Tensor, dim: int) -> list[int]:
    count, itemsize = data.numel(), data.element_size()
    if not data.dim() or (length := data.shape[dim]) <= _SORTED_IN_PLACE:
        return []
    copies = []
    if data.stride(dim) != 1:
        copies = [count * itemsize, count * itemsize, count * _INDEX]
    elif torch.empty_like(data).stride() != data.stride():
        copies = [count * itemsize]
    if count == length or length >= 1_000_000:
        return copies + _radix_sort(length, itemsize)
    if count // length < 128:  # All rows are sorted as one, and then again by row.
        return [*copies, count * _INDEX, count * itemsize, *_radix_sort(count, itemsize)]
    return copies + _radix_sort(count, itemsize)


def sort_scratch(gpu: Gpu, call: SimpleNamespace, result: Any) -> list[int]:
    return _sort(call.self, call.dim)


def topk_scratch(gpu: Gpu, call: SimpleNamespace, result: tuple[Tensor, Tensor]) -> list[int]:
    values, indices = result
    if not (call.sorted and call.k > _SORTED_IN_PLACE):
        return []
    return [indices.nbytes, values.nbytes, *_sort(values, call.dim)]


def multinomial_scratch(gpu: Gpu, call: SimpleNamespace, result: Tensor) -> list[int]:
    """Its own copy, the shares and their running sum. Without replacement, only noise."""
    return [size_of(call.self)] * (3 if call.replacement and call.num_samples > 1 else 1)


def compares_all_pairs(elements: Any, wanted: Any) -> bool:
    """``isin`` does so for a few wanted values, and otherwise sorts."""
    count, few = (one.numel() if isinstance(one, Tensor) else 1 for one in (elements, wanted))
    return few < int(10 * count**0.145)


def isin_scratch(gpu: Gpu, call: SimpleNamespace, result: Tensor) -> list[int]:
    """Without ``assume_unique`` it is a lower bound: the distinct values are sorted once more."""
    elements, wanted = getattr(call, "elements", None), getattr(call, "test_elements", None)
    if elements is None or wanted is None:
        return []
    count, itemsize = elements.numel(), elements.element_size()
    if compares_all_pairs(elements, wanted):
        return [count * wanted.numel(), count]
    if call.assume_unique:
        count += wanted.numel()
    joined = count * itemsize * call.assume_unique
    return [joined, count * itemsize, count * _INDEX, *_radix_sort(count, itemsize)]


def index_put_scratch(gpu: Gpu, call: SimpleNamespace, result: Tensor) -> list[int]:
    """To add up, as the gradient of indexing does, it sorts the places that it writes to."""
    given = {dim: index for dim, index in enumerate(call.indices) if index is not None}
    if not call.accumulate or any(index.dtype is torch.bool for index in given.values()):
        return []
    places = broadcast_size(*given.values())
    each = math.prod(size for dim, size in enumerate(result.shape) if dim not in given)
    is_ready = call.values.is_contiguous() and call.values.numel() == places * each
    values = 0 if is_ready else places * each * result.element_size()
    are_apart = max(given) - min(given) >= len(given)
    target = [size_of(result)] if are_apart else copied_into(CHANNELS_FIRST, result)
    return [*target, values, *[places * _INDEX] * 3, *_radix_sort(places, _INDEX)]
