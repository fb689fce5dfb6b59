"""Fused attention, and the fused layers of ``nn.Transformer``.

A causal mask does not halve the count, as in torch's own counter. The math kernel needs no rule:
it is made of matrix products.
"""

from math import prod
from typing import Any

from pytest_torchmem.analysis.flops.matmul import Rule, Shape


def attention(query: Shape, key: Shape, value: Shape, *_: Any) -> int:
    """Shapes end in (positions, features). The query's heads count, as keys may have fewer."""
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def attention_backward(gradient: Shape, query: Shape, key: Shape, value: Shape, *_: Any) -> int:
    """Two gradients for each of the two products, and the scores once more."""
    return 2 * prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


def _kernel(rule: Rule, tensors: int, offsets_at: int, *, heads_first: bool = False) -> Rule:
    """The kernels under ``scaled_dot_product_attention``, which can also be called directly."""

    def count(*arguments: Any) -> int:
        if arguments[offsets_at]:
            raise ValueError("the lengths of packed sequences are data, not shapes")
        shapes = arguments[:tensors]
        return rule(*(shapes if heads_first else [(b, h, n, d) for b, n, h, d in shapes]))

    return count


def multi_head_attention(query: Shape, key: Shape, value: Shape, width: int, *_: Any) -> int:
    projections = 2 * (2 * prod(query) + prod(key) + prod(value)) * width
    return projections + attention(query, key, value)


def encoder_layer(data: Shape, width: int, *rest: Any) -> int:
    widen, narrow = rest[12], rest[14]
    feed_forward = 2 * prod(data[:-1]) * (prod(widen) + prod(narrow))
    return multi_head_attention(data, data, data, width) + feed_forward


_FUSED = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)

RULES: dict[str, Rule] = {
    **{f"aten::_scaled_dot_product_{name}": attention for name in _FUSED},
    **{f"aten::_scaled_dot_product_{name}_backward": attention_backward for name in _FUSED},
    "aten::_scaled_dot_product_attention_math_for_mps": attention,
    "aten::_flash_attention_forward": _kernel(attention, 3, offsets_at=3),
    "aten::_flash_attention_backward": _kernel(attention_backward, 4, offsets_at=6),
    "aten::_efficient_attention_forward": _kernel(attention, 3, offsets_at=4),
    "aten::_efficient_attention_backward": _kernel(attention_backward, 4, offsets_at=6),
    "aten::_cudnn_attention_forward": _kernel(attention, 3, offsets_at=4, heads_first=True),
    "aten::_cudnn_attention_backward": _kernel(attention_backward, 4, 9, heads_first=True),
    "higher_order::flex_attention": attention,
    "aten::_native_multi_head_attention": multi_head_attention,
    "aten::_transformer_encoder_layer_fwd": encoder_layer,
}
