"""Convolution and pooling. After aten/src/ATen/native/Convolution.cpp and cudnn/ConvShared.cpp.

torch's shape rules lay the results out for whichever kernel this machine's CPU would take.
"""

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
