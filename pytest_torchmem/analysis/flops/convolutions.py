"""Convolutions. Padding counts as data, as in the published figures."""

from collections.abc import Sequence
from math import prod
from typing import Any

from pytest_torchmem.analysis.flops.matmul import Rule, Shape


def convolution(
    data: Shape,
    weight: Shape,
    bias: Shape | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    *_: Any,
) -> int:
    """The whole weight is applied once per output position; if transposed, per input position."""
    positions = list(data[2:])
    if not transposed:
        for axis, kernel in enumerate(weight[2:]):
            # A list of one number stands for all axes.
            step, pad, gap = (values[axis % len(values)] for values in (stride, padding, dilation))
            positions[axis] = (positions[axis] + 2 * pad - gap * (kernel - 1) - 1) // step + 1
    return 2 * data[0] * prod(positions) * prod(weight)


def convolution_backward(
    gradient: Shape,
    data: Shape,
    weight: Shape,
    bias: object,
    stride: object,
    padding: object,
    dilation: object,
    transposed: bool,
    output_padding: object,
    groups: int,
    wanted: Sequence[bool],
    *_: Any,
) -> int:
    """The gradients of the input and of the weight each cost as much as the forward pass."""
    positions = (data if transposed else gradient)[2:]
    return 2 * data[0] * prod(positions) * prod(weight) * sum(wanted[:2])


def _onednn(
    data: Shape, weight: Shape, bias: Shape | None, padding: Shape, stride: Shape, *rest: Any
) -> int:
    return convolution(data, weight, bias, stride, padding, rest[0], False)


RULES: dict[str, Rule] = {
    "aten::convolution": convolution,
    "aten::_convolution": convolution,
    "aten::convolution_backward": convolution_backward,
    "aten::mkldnn_convolution": _onednn,
}
