"""Which kernel ``scaled_dot_product_attention`` takes on a GPU, and what that allocates.

After aten/src/ATen/native/transformers/attention.cpp and cuda/sdp_utils.cpp beside it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, copied_into
from pytest_torchmem.simulation.memory.caching_allocator import round_up
from pytest_torchmem.torch_compat.attention import chosen_priority

_aten: Any = torch.ops.aten
_backends: Any = torch.backends.cuda
_ALIGNMENT = 8
_CUDNN, _FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
_EFFICIENT, _MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_FUSES_MORE_SHAPES = torch.__version__ >= "2.14"
"""No batch, one key head for all queries, and groups of heads in the memory-efficient kernel."""


def compose(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    inputs = query, key, value
    if len({tensor.dtype for tensor in inputs}) > 1:
        raise RuntimeError("query, key and value must have the same dtype.")
    if _FUSES_MORE_SHAPES and all(tensor.dim() == 3 for tensor in inputs):
        batched = query[None], key[None], value[None], attn_mask, dropout_p, is_causal
        return compose(gpu, *batched, scale=scale, enable_gqa=enable_gqa).squeeze(0)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    fusable = _is_fusable(*inputs, attn_mask, enable_gqa)
    takes = {
        _CUDNN: fusable and _cudnn_takes(gpu, *inputs, attn_mask),
        _FLASH: fusable and attn_mask is None and _flash_takes(gpu, *inputs, is_causal, trains),
        _EFFICIENT: fusable and _efficient_takes(gpu, *inputs),
        _MATH: _backends.math_sdp_enabled(),
    }
    backend = next(filter(takes.get, chosen_priority() or _default_priority(gpu)), None)
    mask = attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    flags = trains, dropout_p, is_causal
    if backend == _CUDNN:
        return _aten._scaled_dot_product_cudnn_attention(*inputs, mask, *flags, scale=scale)[0]
    if backend == _FLASH:
        width = query.shape[-1]
        padded = [pad(t, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else t for t in inputs]
        output = _aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal)[0]
        return output[..., :width] if width % _ALIGNMENT else output
    if backend == _EFFICIENT:
        if mask is not None:
            mask = _aligned(mask).expand(*query.shape[:-1], key.shape[-2])
        return _aten._scaled_dot_product_efficient_attention(*inputs, mask, *flags, scale=scale)[0]
    if backend is None:
        raise RuntimeError("none of the attention kernels that are enabled takes these inputs.")
    return _aten._scaled_dot_product_attention_math(
        *inputs, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _default_priority(gpu: Gpu) -> list[SDPBackend]:
    others = [_FLASH, _EFFICIENT, _MATH]
    return [_CUDNN, *others] if gpu.capability[0] in (9, 10) else [*others, _CUDNN]


def _flash_takes(
    gpu: Gpu, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, trains: bool
) -> bool:
    width = query.shape[-1]
    short_of_shared_memory = gpu.capability[0] in (8, 12) and gpu.capability != (8, 0)
    return (
        _backends.flash_sdp_enabled()
        and gpu.capability >= (8, 0)
        and _is_half(gpu, query)
        and width == value.shape[-1] <= 256
        and not (trains and short_of_shared_memory and 192 < width <= 224)
        and not (is_causal and query.shape[-2] != key.shape[-2])
    )


def _efficient_takes(gpu: Gpu, query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_half = _is_half(gpu, query)
    alignment = _ALIGNMENT if is_half else 4 if gpu.capability >= (8, 0) else 1
    return (
        _backends.mem_efficient_sdp_enabled()
        and (is_half or query.dtype is torch.float32)
        and (query.shape[1] == key.shape[1] or _FUSES_MORE_SHAPES)
        and not (query.shape[-1] % alignment or value.shape[-1] % alignment)
    )


def _cudnn_takes(gpu: Gpu, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    widths = query.shape[-1], value.shape[-1]
    return (
        _backends.cudnn_sdp_enabled()
        and gpu.capability >= (8, 0)
        and _is_half(gpu, query)
        and all(width <= 128 and not width % _ALIGNMENT for width in widths)
        and key.shape[-2] > 1
        and not (mask is not None and mask.requires_grad)
        and not torch.are_deterministic_algorithms_enabled()
    )


def _is_half(gpu: Gpu, tensor: Tensor) -> bool:
    """GPUs before Ampere have no fused kernel for bf16."""
    has_bf16 = gpu.capability >= (8, 0)
    return tensor.dtype is torch.float16 or (has_bf16 and tensor.dtype is torch.bfloat16)


def _is_fusable(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, gqa: bool) -> bool:
    """What all the fused kernels demand."""
    inputs = query, key, value
    gqa = gqa or (_FUSES_MORE_SHAPES and key.dim() == 4 and key.shape[1] == 1)
    return (
        all(t.dim() == 4 and t.numel() and (t.stride(-1) == 1 or t.shape[-1] == 1) for t in inputs)
        and query.shape[0] == key.shape[0] == value.shape[0]
        and query.shape[-1] == key.shape[-1]
        and key.shape[1:3] == value.shape[1:3]
        and (query.shape[1] % key.shape[1] == 0 if gqa else query.shape[1] == key.shape[1])
        and (mask is None or mask.stride(-1) == 1)
    )


def _aligned(mask: Tensor) -> Tensor:
    if not any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]


def backward_copies(gradient: Tensor, *_: Any) -> list[int]:
    return copied_into(CHANNELS_FIRST, gradient.transpose(1, 2))


def flash_backward_copies(gradient: Tensor, *inputs: Any) -> list[int]:
    output = inputs[3]
    return backward_copies(gradient) + backward_copies(output)


def backward_workspace(gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> list[int]:
    width = query.shape[-1]
    return _accumulators(query, key, 64 if width <= 64 else 128, round_up(width, 64))


def flash_backward_workspace(gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> list[int]:
    width = query.shape[-1]
    return _accumulators(query, key, 128, round_up(width, 32) if width <= 192 else 256)


def _accumulators(query: Tensor, key: Tensor, tile: int, width: int) -> list[int]:
    """The query's gradient is added up in fp32, in whole tiles, beside one sum for each row.

    Grouped keys and values first get a gradient for every head of the query.
    """
    batch, heads, positions, _ = query.shape
    sums, groups = (
        batch * heads * round_up(positions, tile) * torch.float32.itemsize,
        heads // key.shape[1],
    )
    return [sums, sums * width] + [size_of(key) * groups] * (2 if groups > 1 else 0)
