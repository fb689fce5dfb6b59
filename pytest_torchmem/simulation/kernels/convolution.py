"""Convolution, pooling and upsampling. After aten/src/ATen/native/Convolution.cpp.

torch's shape rules lay the results out for whichever kernel this machine's CPU would take.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, copied_into, layout_of

_aten: Any = torch.ops.aten


def _layout(data: Tensor, weight: Tensor) -> torch.memory_format:
    """Channels come last if they do in either. That holds for depthwise convolutions too."""
    if data.dtype is torch.float64 or not torch.backends.cudnn.enabled:
        return CHANNELS_FIRST
    return layout_of(weight) if layout_of(data) == CHANNELS_FIRST else layout_of(data)


def results(data: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    output = _aten.convolution(data, weight, *rest)
    return torch.empty_like(output, memory_format=_layout(data, weight))


def backward_results(gradient: Tensor, data: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    *images, of_bias = _aten.convolution_backward(gradient, data, weight, *rest)
    layout = _layout(data, weight)
    dense = (None if t is None else torch.empty_like(t, memory_format=layout) for t in images)
    return *dense, of_bias


def copies(data: Tensor, weight: Tensor, *_: Any) -> list[int]:
    return copied_into(_layout(data, weight), data, weight)


def backward_copies(gradient: Tensor, data: Tensor, weight: Tensor, *rest: Any) -> list[int]:
    """Only the weight's gradient needs the input, and by then the weight's copy is gone."""
    wanted = rest[-1]
    return copied_into(_layout(data, weight), data if wanted[1] else weight, gradient)


def max_pool_copies(data: Tensor, *_: Any) -> list[int]:
    return copied_into(layout_of(data), data)


def max_pool_backward_copies(gradient: Tensor, data: Tensor, *_: Any) -> list[int]:
    return copied_into(layout_of(data), data, gradient)


def resize_copies(data: Tensor, size: Sequence[int], *_: Any) -> list[int]:
    """For a kernel that takes only dense channels first. Its result has the input's layout."""
    result = math.prod([*data.shape[:2], *size]) * data.element_size()
    return [result] * (layout_of(data) != CHANNELS_FIRST) + copied_into(CHANNELS_FIRST, data)


def nearest_copies(data: Tensor, *rest: Any) -> list[int]:
    has_kernel = layout_of(data) == torch.channels_last and data.shape[1] >= 4
    return max_pool_copies(data) if has_kernel else resize_copies(data, *rest)


def resize_backward_copies(gradient: Tensor, _: Any, shape: Sequence[int], *__: Any) -> list[int]:
    return resize_copies(gradient, shape[2:])


def nearest_backward_copies(gradient: Tensor, _: Any, shape: Sequence[int], *__: Any) -> list[int]:
    return nearest_copies(gradient, shape[2:])
