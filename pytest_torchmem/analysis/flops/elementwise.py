"""Elementwise FLOPs: a fixed number per element. They are never part of ``flops``.

Kernels differ too much for a true count, so this is a convention, spelled out in docs/graph.md.
Every rule takes the shape of the operator's first result, then its arguments.
"""

from math import prod
from typing import Any

from pytest_torchmem.analysis.flops.matmul import Rule, Shape


def _per_result(flops: int) -> Rule:
    return lambda result, *_: flops * prod(result)


def _per_input(flops: int) -> Rule:
    return lambda result, data, *_: flops * prod(data)


def _norm(data: Shape, weight: Shape | None, bias: Shape | None, statistics: bool = True) -> int:
    """Per element: 2 to normalize, 3 for the statistics, and 1 each for a weight and a bias."""
    return prod(data) * (2 + 3 * statistics + (weight is not None) + (bias is not None))


def _batch_norm(result: Shape, data: Shape, weight: Any, bias: Any, *rest: Any) -> int:
    training = next(argument for argument in rest if isinstance(argument, bool))
    return _norm(data, weight, bias, training)


def _pooling(axes: int) -> Rule:
    # A list of one number stands for all axes.
    return lambda result, data, window, *_: prod(result) * prod(window) ** (axes // len(window))


def _adaptive_pooling(result: Shape, data: Shape, *_: Any) -> int:
    """Windows overlap where an axis does not divide evenly."""
    return prod(
        sum(-(-(index + 1) * size // count) - index * size // count for index in range(count))
        for size, count in zip(data, result, strict=True)
    )


# The operators that torch does not tag as pointwise in every version.
_POINTWISE = """
    _prelu_kernel celu elu floor_divide gelu glu hardshrink hardsigmoid hardswish hardtanh
    leaky_relu log_sigmoid_forward mish native_dropout relu rrelu_with_noise rsub silu softplus
    softshrink threshold
"""
_REDUCTIONS = """
    amax amin argmax argmin cumprod cumsum linalg_vector_norm max mean min nansum norm prod sum
"""
_MOVES = "clone conj_physical copy fill masked_fill where"

_RULES: dict[str, Rule] = {
    **dict.fromkeys(_POINTWISE.split(), _per_result(1)),
    **dict.fromkeys(_REDUCTIONS.split(), _per_input(1)),
    **dict.fromkeys(_MOVES.split(), _per_result(0)),
    **dict.fromkeys(("std", "std_mean", "var", "var_mean"), _per_input(3)),
    **dict.fromkeys(("_log_softmax", "_safe_softmax", "_softmax"), _per_input(5)),
    "native_layer_norm": lambda result, data, axes, weight, bias, *_: _norm(data, weight, bias),
    "native_group_norm": lambda result, data, weight, bias, *_: _norm(data, weight, bias),
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda result, data, weight, bias, *_: _norm(
        data, weight, bias, False
    ),
    **{f"avg_pool{axes}d": _pooling(axes) for axes in (2, 3)},
    **{f"max_pool{axes}d_with_indices": _pooling(axes) for axes in (2, 3)},
    **{f"_adaptive_avg_pool{axes}d": _adaptive_pooling for axes in (2, 3)},
    **{f"adaptive_max_pool{axes}d": _adaptive_pooling for axes in (2, 3)},
}


def elementwise_flops(
    name: str, result: Shape, arguments: tuple[Any, ...], *, is_pointwise: bool
) -> int:
    """``arguments`` has shapes for tensors. ``is_pointwise`` is torch's tag on the operator."""
    rule = _RULES.get(name.removeprefix("aten::").removesuffix("_"))
    return rule(result, *arguments) if rule else is_pointwise * prod(result)
