"""Batch, layer, group and RMS norm. After aten/src/ATen/native/Normalization.cpp.

Instance norm is made of batch norm. A CPU build has only torch's own batch norm, so that operator
also takes the place of cuDNN's.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, copied_into, layout_of
from pytest_torchmem.simulation.kernels.reduction import column_sums, divide_up

_aten: Any = torch.ops.aten
_GROUP_NORM_KEEPS_A_COPY = torch.__version__ < "2.14"


def _uses_cudnn(data: Tensor, weight: Tensor | None, training: bool) -> bool:
    return (
        torch.backends.cudnn.enabled
        and weight is not None
        and data.dtype is not torch.bfloat16
        and weight.dtype in (torch.float32, torch.float64)
        and data.dim() > 2
        and data.shape[0] <= (880_801 if training else 65_535)
        and data.numel() < 2**31 - 1
    )


def batch_norm(gpu: Gpu, data: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """For cuDNN the input is made dense first, so the backward pass keeps that copy."""
    layout = layout_of(data)
    if copied_into(layout, data) and _uses_cudnn(data, weight, training=rest[3]):
        return _aten.batch_norm(data.contiguous(memory_format=layout), weight, *rest)
    return NotImplemented


def batch_norm_results(data: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """Unlike cuDNN's kernel and the CPU's, torch's own returns statistics in evaluation too."""
    output, training = _aten.native_batch_norm(data, weight, *rest)[0], rest[3]
    channels = data.shape[1] if training or not _uses_cudnn(data, weight, training) else 0
    dtype = torch.promote_types(data.dtype, torch.float32)
    return output, data.new_empty(channels, dtype=dtype), data.new_empty(channels, dtype=dtype)


def _backward_uses_cudnn(data: Tensor, weight: Tensor | None, *rest: Any) -> bool:
    training = rest[4]
    return bool(training) and _uses_cudnn(data, weight, training)


def batch_norm_backward_results(gradient: Tensor, data: Tensor, *rest: Any) -> tuple[Any, ...]:
    of_data, *others = _aten.native_batch_norm_backward(gradient, data, *rest)
    if of_data is not None and _backward_uses_cudnn(data, *rest):
        of_data = torch.empty_like(data)
    return of_data, *others


def batch_norm_backward_copies(gradient: Tensor, data: Tensor, *rest: Any) -> list[int]:
    return copied_into(layout_of(data), gradient) if _backward_uses_cudnn(data, *rest) else []


def layer_norm_results(*args: Any) -> tuple[Tensor, ...]:
    output, *statistics = _aten.native_layer_norm(*args)
    return output, *(s.to(torch.promote_types(s.dtype, torch.float32)) for s in statistics)


def _partial_gradients(gpu: Gpu, data: Tensor, width: int, parameters: int) -> list[int]:
    """For very many short rows, blocks of 32 rows first sum the parameters' gradients."""
    rows = data.numel() // max(width, 1)
    if not parameters or rows <= 2**16 or width // 32 >= gpu.multiprocessors // 2:
        return []
    blocks = min(divide_up(rows, 32), 2**15 // divide_up(width, 32))
    sums = column_sums(gpu, blocks, width, data.dtype)
    return [*[blocks * width * data.element_size()] * parameters, sums]


def layer_norm_backward_scratch(gpu: Gpu, call: SimpleNamespace, result: Any) -> list[int]:
    width, parameters = math.prod(call.normalized_shape), sum(call.output_mask[1:])
    return _partial_gradients(gpu, call.input, width, parameters)


def group_norm(gpu: Gpu, data: Tensor, groups: int, *rest: Any) -> Any:
    """It has no kernel for channels last. An older torch keeps the dense copy for backward."""
    if data.is_contiguous() or not _GROUP_NORM_KEEPS_A_COPY:
        return NotImplemented
    return _aten.group_norm(data.contiguous(), groups, *rest)


def group_norm_results(data: Tensor, *rest: Any) -> Any:
    return _aten.native_group_norm(data.contiguous(), *rest)


def group_norm_backward_results(gradient: Tensor, data: Tensor, *rest: Any) -> Any:
    of_data, *others = _aten.native_group_norm_backward(gradient, data, *rest)
    return None if of_data is None else of_data.contiguous(), *others


def group_norm_scratch(gpu: Gpu, call: SimpleNamespace, result: Any) -> list[int]:
    """A scale and a shift for each channel of each sample."""
    is_affine = call.weight is not None or call.bias is not None
    return [call.N * call.C * torch.float32.itemsize] * 2 * is_affine


def group_norm_backward_scratch(gpu: Gpu, call: SimpleNamespace, result: Any) -> list[int]:
    channels, groups = (call.N * size * torch.float32.itemsize for size in (call.C, call.group))
    return [channels] * (2 + (call.weight is not None)) + [groups] * 2


class FusedRmsNorm(torch.autograd.Function):
    """A CPU build has neither the kernel nor its gradient, so this allocates what they would."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Tensor | None, axes: int, gpu: Gpu) -> Tensor:
        ctx.gpu = gpu
        dense = data.contiguous()
        output = torch.empty_like(dense)
        dtype = torch.promote_types(data.dtype, torch.float32)
        ctx.save_for_backward(data, weight, data.new_empty(data.shape[:-axes], dtype=dtype))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        data, weight, _ = ctx.saved_tensors
        dense = [tensor.contiguous() for tensor in (*gradients, data)]
        wanted = zip((dense[-1], weight), ctx.needs_input_grad, strict=False)
        results = [torch.empty_like(tensor) if needed else None for tensor, needed in wanted]
        if results[1] is not None:
            sizes = _partial_gradients(ctx.gpu, data, weight.numel(), 1)
            data.new_empty(sum(sizes), dtype=torch.uint8)
        return *results, None, None


def rms_norm(
    gpu: Gpu, data: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: object = None
) -> Any:
    mixed = weight is not None and weight.dtype != data.dtype
    if mixed or data.is_complex() or layout_of(data) != CHANNELS_FIRST:
        return NotImplemented
    return FusedRmsNorm.apply(data, weight, len(shape), gpu)  # type: ignore[no-untyped-call]
