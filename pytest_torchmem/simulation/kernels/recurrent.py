"""Recurrent layers, which cuDNN runs in one call. After aten/src/ATen/native/cudnn/RNN.cpp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, copied_into

_aten: Any = torch.ops.aten
# By cuDNN's number for the kind of cell: the values that its backward pass needs, per hidden
# unit and position. cuDNN does not document the size of its reserve, so this is an estimate.
_SAVED_PER_UNIT = {0: 1, 1: 1, 2: 4 + 2, 3: 3 + 2}
_WITH_BIASES = 4
"""The fewest parameters of a layer that has biases."""


def compose(
    mode: int,
    gpu: Gpu,
    data: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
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


def results(
    data: Tensor,
    weights: Sequence[Tensor],
    per_layer: int,
    flat: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    mode: int,
    width: int,
    projection: int,
    layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    *_: Any,
) -> tuple[Tensor, ...]:
    directions = 1 + bidirectional
    shape = _swapped(data, batch_first).shape
    output = data.new_empty(*shape[:2], (projection or width) * directions)
    units = shape[0] * shape[1] * width * directions * layers
    reserve = units * _SAVED_PER_UNIT[mode] * data.element_size() if train else 0
    # The module keeps its weights in one buffer, except in bf16. Then every call makes its own.
    is_flat = weights[0].dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    return (
        _swapped(output, batch_first),
        torch.empty_like(hidden),
        data.new_empty(0) if cell is None else torch.empty_like(cell),
        data.new_empty(reserve, dtype=torch.uint8),
        data.new_empty(0 if is_flat else sum(weight.numel() for weight in weights)),
    )


def copies(data: Tensor, *rest: Any) -> list[int]:
    return copied_into(CHANNELS_FIRST, _swapped(data, batch_first=rest[9]))


def _weight_gradients(weights: Sequence[Tensor], per_layer: int) -> list[Tensor]:
    """They share one buffer. Without biases, for which that has room, they are copied out."""
    if per_layer < _WITH_BIASES:
        return [torch.empty_like(weight) for weight in weights]
    lengths = [weight.numel() for weight in weights]
    parts = torch.split(weights[0].new_empty(sum(lengths)), lengths)
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def backward_results(
    data: Tensor,
    weights: Sequence[Tensor],
    per_layer: int,
    flat: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    *rest: Any,
) -> tuple[Any, ...]:
    batch_first, wanted = rest[8], rest[-1]
    return (
        _swapped(data.new_empty(_swapped(data, batch_first).shape), batch_first),
        torch.empty_like(hidden),
        None if cell is None else torch.empty_like(cell),
        _weight_gradients(weights, per_layer) if wanted[3] else [],
    )


def backward_copies(data: Tensor, weights: Sequence[Tensor], *rest: Any) -> list[int]:
    output, gradient, batch_first, wanted = rest[4], rest[5], rest[12], rest[-1]
    gradient = output.new_empty(output.shape) if gradient is None else gradient
    of_gradient = sum(copied_into(CHANNELS_FIRST, _swapped(gradient, batch_first)))
    # That copy is gone before the weights' gradients are made, so only its excess counts.
    excess = max(0, of_gradient - (sum(map(size_of, weights)) if wanted[3] else 0))
    return [*copied_into(CHANNELS_FIRST, _swapped(data, batch_first)), excess]


def backward_workspace(
    data: Tensor, weights: Sequence[Tensor], per_layer: int, flat: Tensor, *rest: Any
) -> list[int]:
    """Zeros take the place of the gradient of each result that went unused."""
    (hidden, cell, output), gradients, wanted = rest[:3], rest[3:6], rest[-1]
    pairs = zip((output, hidden, cell), gradients, strict=True)
    zeros = [size_of(like) for like, gradient in pairs if like is not None and gradient is None]
    copied_out = wanted[3] and per_layer < _WITH_BIASES
    return [*zeros, sum(map(size_of, weights)) if copied_out else 0]
