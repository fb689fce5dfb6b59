"""The fused inference path of ``nn.TransformerEncoderLayer`` and ``nn.MultiheadAttention``.

After aten/src/ATen/native/transformers/transformer.cpp and cuda/attention.cu beside it.
"""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional

from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST

_MASKED_SOFTMAX_LENGTH = 1024


def layer(call: SimpleNamespace) -> Tensor:
    def norm(data: Tensor, number: int) -> Tensor:
        weight, bias = (getattr(call, f"norm_{name}_{number}") for name in ("weight", "bias"))
        return functional.layer_norm(data, [call.embed_dim], weight, bias, call.eps)

    data = norm(call.src, 1) if call.norm_first else call.src
    data = _attend(call, data, call.num_heads, need_weights=False)[0].add_(call.src)
    residual = data = data if call.norm_first else norm(data, 1)
    data = norm(data, 2) if call.norm_first else data
    # The activation is part of the first product.
    hidden = functional.linear(data, call.ffn_weight_1, call.ffn_bias_1)
    data = functional.linear(hidden, call.ffn_weight_2, call.ffn_bias_2).add_(residual)
    del hidden
    return data if call.norm_first else norm(data, 2)


def attention(call: SimpleNamespace) -> tuple[Tensor, Tensor | None]:
    return _attend(call, call.query, call.num_head, call.need_weights)


def _attend(
    call: SimpleNamespace, data: Tensor, heads: int, need_weights: bool
) -> tuple[Tensor, Tensor | None]:
    batch, length, width = data.shape
    packed = functional.linear(data, call.qkv_weight, call.qkv_bias)
    packed = packed.view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    is_fused = call.mask is None and not need_weights and width // heads % 4 == 0
    weights = None
    if is_fused and data.dtype is not torch.float64:
        context = functional.scaled_dot_product_attention(packed[0], packed[1], packed[2])
    else:
        packed = packed.clone(memory_format=CHANNELS_FIRST)
        context, weights = packed[0], packed[0] @ packed[1].mT
        if call.mask is not None:
            is_masked = call.mask.to(torch.bool)
            # Rows that are too long for the masked softmax are filled and normalized in turn.
            count = 1 if length <= _MASKED_SOFTMAX_LENGTH else 3
            weights = list(map(torch.empty_like, [weights] * count)).pop()
            del is_masked
        # The result takes the place of the queries.
        context.flatten(0, 1).baddbmm_(weights.flatten(0, 1), packed[2].flatten(0, 1), beta=0)
        weights = weights if need_weights else None
    merged = context.transpose(1, 2).reshape(batch, length, width)
    output = functional.linear(merged, call.proj_weight, call.proj_bias)
    del merged
    return output, weights.sum(1) if weights is not None and call.average_attn_weights else weights
