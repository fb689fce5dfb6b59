"""Fused recurrent layers. Unfused ones need no rule: they are made of matrix products."""

from collections.abc import Sequence
from math import prod
from typing import Any

from pytest_torchmem.analysis.flops.matmul import Rule, Shape


def recurrent(data: Shape, weights: Sequence[Shape], *_: Any) -> int:
    """Each matrix, of every layer and direction, is applied once per position."""
    return 2 * prod(data[:-1]) * sum(prod(weight) for weight in weights if len(weight) == 2)


def recurrent_backward(data: Shape, weights: Sequence[Shape], *rest: Any) -> int:
    """The states' gradients are always computed; the weights' only if wanted."""
    wanted = rest[-1]
    return recurrent(data, weights) * (2 if wanted[3] else 1)


def _onednn(data: Shape, input_weight: Shape, hidden_weight: Shape, *_: Any) -> int:
    return recurrent(data, [input_weight, hidden_weight])


RULES: dict[str, Rule] = {
    "aten::mkldnn_rnn_layer": _onednn,
    # oneDNN computes every gradient, wanted or not.
    "aten::mkldnn_rnn_layer_backward": lambda *arguments: 2 * _onednn(*arguments),
    "aten::_cudnn_rnn": recurrent,
    "aten::_cudnn_rnn_backward": recurrent_backward,
    "aten::miopen_rnn": recurrent,
    "aten::miopen_rnn_backward": recurrent_backward,
}
