"""Matrix products. Every rule takes an operator's arguments, with shapes for tensors."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, TypeAlias

Shape: TypeAlias = Sequence[int]
Rule: TypeAlias = Callable[..., int]


def matmul(left: Shape, right: Shape, *_: Any) -> int:
    """Each element on the left meets each column on the right, batched or not."""
    return 2 * prod(left) * (right[-1] if len(right) > 1 else 1)


def outer(left: Shape, right: Shape, *_: Any) -> int:
    return 2 * prod(left) * prod(right)


def vector_products(left: Shape, right: Shape, *_: Any) -> int:
    return 2 * prod(map(max, zip_longest(reversed(left), reversed(right), fillvalue=1)))


def linear(data: Shape, weight: Shape, *_: Any) -> int:
    return 2 * prod(data) * weight[0]


def linear_backward(data: Shape, gradient: Shape, weight: Shape, wanted: Sequence[bool]) -> int:
    return linear(data, weight) * sum(wanted[:2])


def grouped(left: Shape, right: Shape, *_: Any) -> int:
    """With a flat right side, the groups share its columns out among themselves."""
    return 2 * left[-2] * left[-1] * right[-1] * (left[0] if len(left) == len(right) == 3 else 1)


def after_addend(rule: Rule) -> Rule:
    return lambda addend, *rest: rule(*rest)


RULES: dict[str, Rule] = {
    **{
        f"aten::{name}": matmul
        for name in ("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2")
    },
    **{
        f"aten::{name}{in_place}": after_addend(matmul)
        for name in ("addmm", "addbmm", "baddbmm", "addmv")
        for in_place in ("", "_")
    },
    "aten::_addmm_activation": after_addend(matmul),
    "aten::outer": outer,
    "aten::addr": after_addend(outer),
    "aten::addr_": after_addend(outer),
    "aten::linalg_vecdot": vector_products,
    "aten::_grouped_mm": grouped,
    "aten::_scaled_grouped_mm": grouped,
    "aten::_scaled_grouped_mm_v2": grouped,
    "aten::_weight_int8pack_mm": linear,
    "aten::_weight_int4pack_mm_for_cpu": linear,
    "aten::mkldnn_linear": linear,
    "aten::mkldnn_linear_backward": linear_backward,
    "mkldnn::_linear_pointwise": linear,
    "mkl::_mkl_linear": lambda data, packed, weight, *_: linear(data, weight),
}
