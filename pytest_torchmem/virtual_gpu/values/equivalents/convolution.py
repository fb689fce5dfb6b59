"""cuDNN's and CUDA's own convolutions, and cuDNN's spatial transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def convolution(self: Tensor, weight: Tensor, **given: Any) -> Any:
    transposed = "output_padding" in given
    return aten.convolution(
        self,
        weight,
        given.get("bias"),
        given["stride"],
        given["padding"],
        given["dilation"],
        transposed,
        given.get("output_padding", [0] * (self.ndim - 2)),
        given.get("groups", self.shape[1]),  # The depthwise kernels do not say.
    )


def grid_sampler_backward(self: Tensor, grid: Tensor, grad_output: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad_output, self, grid, 0, 0, True, [True, True])


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "cudnn_convolution": convolution,
    "cudnn_convolution_transpose": convolution,
    "_conv_depthwise2d": convolution,
    "conv_depthwise3d": convolution,
    "cudnn_grid_sampler": lambda self, grid: aten.grid_sampler_2d(self, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": grid_sampler_backward,
}
