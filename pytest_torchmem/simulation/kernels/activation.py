"""Softmax, log-sigmoid and dropout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.simulation.kernels.layouts import layout_of


def _widen(kernel: Any, gpu: Gpu, data: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """From fp16, though not from bf16, softmax gives an fp32 result without a copy."""
    if data.dtype is torch.float16 and dtype is torch.float32:
        return kernel(data, dim, True)
    return NotImplemented


softmax = partial(_widen, torch.ops.aten._softmax)
log_softmax = partial(_widen, torch.ops.aten._log_softmax)


def softmax_results(data: Tensor, dim: int, widen: bool) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.float32 if widen else data.dtype)


def softmax_backward_copies(gradient: Tensor, output: Tensor, *_: Any) -> list[int]:
    """It starts from the product of the two, which has the gradient's layout until it is copied."""
    dense = gradient.is_contiguous() or (gradient * output).is_contiguous()
    return [size_of(output)] * (1 if dense else 2)


def log_softmax_backward_results(gradient: Tensor, output: Tensor, dim: int, dtype: Any) -> Tensor:
    return output.new_empty(output.shape, dtype=dtype)


def log_sigmoid_results(data: Tensor) -> tuple[Tensor, Tensor]:
    """Only the CPU's kernel fills the second result."""
    return torch.empty_like(data), data.new_empty(0)


def dropout(gpu: Gpu, data: Tensor, p: float, train: bool) -> Any:
    """The fused kernel's mask takes one byte an element."""
    if train and 0 < p < 1 and data.numel():
        return torch.ops.aten.native_dropout(data, p, train)[0]
    return NotImplemented


def dropout_backward_results(gradient: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(gradient, memory_format=layout_of(gradient))
