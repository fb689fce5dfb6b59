"""Recurrent layers, which cuDNN runs in one call. After aten/src/ATen/native/cudnn/RNN.cpp."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, copied_into
from pytest_torchmem.torch_compat.dispatcher import named_arguments

_aten: Any = torch.ops.aten
# By cuDNN's number for the kind of cell: the values that its backward pass needs, per hidden
# unit and position. cuDNN does not document the size of its reserve, so this is an estimate.
_SAVED_PER_UNIT = {0: 1, 1: 1, 2: 4 + 2, 3: 3 + 2}
_WITH_BIASES = 4
"""The fewest parameters of a layer that has biases."""


def compose(mode: int, gpu: Gpu, data: Tensor, state: Tensor | Sequence[Tensor], *rest: Any) -> Any:
    """``mode`` is cuDNN's number for the kind of cell."""
    weights, _, layers, dropout, train, bidirectional, batch_first = rest
    if not torch.backends.cudnn.enabled:
        return NotImplemented
    hidden, cell = (state, None) if isinstance(state, Tensor) else state
    width = (hidden if cell is None else cell).shape[-1]
    projection = 0 if width == hidden.shape[-1] else hidden.shape[-1]
    per_layer = len(weights) // (layers * (1 + bidirectional))
    sizes = mode, width, projection, layers
    options: tuple[object, ...] = batch_first, dropout, train, bidirectional, [], None
    outputs = _aten._cudnn_rnn(data, weights, per_layer, None, hidden, cell, *sizes, *options)
    return outputs[: 2 if cell is None else 3]


def _swapped(sequences: Tensor, batch_first: bool) -> Tensor:
    """Between the user's order of axes and cuDNN's, where time comes first."""
    return sequences.transpose(0, 1) if batch_first else sequences


def _by_name(operator: Any, args: Sequence[Any]) -> SimpleNamespace:
    """These operators have up to 22 arguments, so they are read by the names in the schema."""
    return SimpleNamespace(**named_arguments(operator.default, args, {}))


def results(*args: Any) -> tuple[Tensor, ...]:
    rnn = _by_name(_aten._cudnn_rnn, args)
    data, directions = rnn.input, 1 + rnn.bidirectional
    length, batch = _swapped(data, rnn.batch_first).shape[:2]
    output = data.new_empty(length, batch, (rnn.proj_size or rnn.hidden_size) * directions)
    units = length * batch * rnn.hidden_size * directions * rnn.num_layers
    reserve = units * _SAVED_PER_UNIT[rnn.mode] * data.element_size() if rnn.train else 0
    # The module keeps its weights in one buffer, except in bf16. Then every call makes its own.
    is_flat = rnn.weight[0].dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    return (
        _swapped(output, rnn.batch_first),
        torch.empty_like(rnn.hx),
        data.new_empty(0) if rnn.cx is None else torch.empty_like(rnn.cx),
        data.new_empty(reserve, dtype=torch.uint8),
        data.new_empty(0 if is_flat else sum(weight.numel() for weight in rnn.weight)),
    )


def copies(*args: Any) -> list[int]:
    rnn = _by_name(_aten._cudnn_rnn, args)
    return copied_into(CHANNELS_FIRST, _swapped(rnn.input, rnn.batch_first))


def _weight_gradients(weights: Sequence[Tensor], per_layer: int) -> list[Tensor]:
    """They share one buffer. Without biases, for which that has room, they are copied out."""
    if per_layer < _WITH_BIASES:
        return [torch.empty_like(weight) for weight in weights]
    lengths = [weight.numel() for weight in weights]
    parts = torch.split(weights[0].new_empty(sum(lengths)), lengths)
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def backward_results(*args: Any) -> tuple[Any, ...]:
    rnn = _by_name(_aten._cudnn_rnn_backward, args)
    time_first = rnn.input.new_empty(_swapped(rnn.input, rnn.batch_first).shape)
    states = [None if state is None else torch.empty_like(state) for state in (rnn.hx, rnn.cx)]
    weights = _weight_gradients(rnn.weight, rnn.weight_stride0) if rnn.output_mask[3] else []
    return _swapped(time_first, rnn.batch_first), *states, weights


def backward_copies(*args: Any) -> list[int]:
    rnn = _by_name(_aten._cudnn_rnn_backward, args)
    output = rnn.output
    gradient = output.new_empty(output.shape) if rnn.grad_output is None else rnn.grad_output
    of_gradient = sum(copied_into(CHANNELS_FIRST, _swapped(gradient, rnn.batch_first)))
    # That copy is gone before the weights' gradients are made, so only its excess counts.
    excess = max(0, of_gradient - (sum(map(size_of, rnn.weight)) if rnn.output_mask[3] else 0))
    return [*copied_into(CHANNELS_FIRST, _swapped(rnn.input, rnn.batch_first)), excess]


def backward_workspace(*args: Any) -> list[int]:
    """Zeros take the place of the gradient of each result that went unused."""
    rnn = _by_name(_aten._cudnn_rnn_backward, args)
    pairs = (rnn.output, rnn.grad_output), (rnn.hx, rnn.grad_hy), (rnn.cx, rnn.grad_cy)
    zeros = [size_of(like) for like, gradient in pairs if like is not None and gradient is None]
    copied_out = rnn.output_mask[3] and rnn.weight_stride0 < _WITH_BIASES
    return [*zeros, sum(map(size_of, rnn.weight)) if copied_out else 0]
