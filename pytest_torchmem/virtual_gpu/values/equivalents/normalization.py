"""Batch and RMS normalization, and softmax."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_OPERANDS = ("input", "weight", "bias", "running_mean", "running_var")


def batch_norm(training: bool, momentum: float, eps: float, **given: Any) -> tuple[Tensor, ...]:
    """Outside training, only CUDA returns the statistics that it used."""
    operands = (given.get(name) for name in _OPERANDS)
    output, mean, inverse_std = aten.native_batch_norm(*operands, training, momentum, eps)
    if not training:
        mean, inverse_std = given["running_mean"], (given["running_var"] + eps).rsqrt()
    return output, mean, inverse_std


def cudnn_batch_norm(exponential_average_factor: float, epsilon: float, **given: Any) -> Any:
    return *batch_norm(momentum=exponential_average_factor, eps=epsilon, **given), 0


def cudnn_batch_norm_backward(grad_output: Tensor, epsilon: float, **given: Any) -> Any:
    names = ("input", "weight", "running_mean", "running_var", "save_mean", "save_var")
    operands = (given[name] for name in names)
    return aten.native_batch_norm_backward(grad_output, *operands, True, epsilon, [True] * 3)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    inverse = (input.square().mean(_last(normalized_shape), keepdim=True) + eps).rsqrt()
    return input * inverse * (1 if weight is None else weight), inverse


def rms_norm_backward(
    grad_out: Tensor, input: Tensor, rstd: Tensor, weight: Tensor | None, **given: Any
) -> tuple[Tensor, Tensor]:
    shape = given["normalized_shape"]
    normalized, scaled = input * rstd, grad_out * (1 if weight is None else weight)
    along = (scaled * normalized).mean(_last(shape), keepdim=True)
    return (scaled - normalized * along) * rstd, (grad_out * normalized).reshape(-1, *shape).sum(0)


def _last(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _softmax(operator: Any) -> Callable[..., Any]:
    def forward(self: Tensor, dim: int, half_to_float: bool, **_: Any) -> Any:
        return operator(self.float() if half_to_float else self, dim, False)

    return forward


def _softmax_backward(operator: Any) -> Callable[..., Any]:
    def backward(grad_output: Tensor, output: Tensor, dim: int, **_: Any) -> Any:
        return operator(grad_output, output, dim, output.dtype)

    return backward


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "native_batch_norm": batch_norm,
    "_native_batch_norm_legit": batch_norm,
    "_batch_norm_with_update": lambda **given: (*batch_norm(True, **given), 0),
    "cudnn_batch_norm": cudnn_batch_norm,
    "cudnn_batch_norm_backward": cudnn_batch_norm_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "_softmax": _softmax(aten._softmax),
    "_log_softmax": _softmax(aten._log_softmax),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
}
