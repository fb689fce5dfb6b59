"""``LSTMCell`` and ``GRUCell``: two products, then one kernel for all the gates.

After aten/src/ATen/native/RNN.cpp and cuda/RNN.cu.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu

_aten: Any = torch.ops.aten
_GRU_GATES, _GRU_SAVED = 3, 5
"""Values per hidden unit."""


def _fused(kernel: Any, data: Tensor, states: Sequence[Tensor], *parameters: Any) -> Any:
    input_weight, hidden_weight, *biases = parameters
    if any(state.shape != (data.shape[0], hidden_weight.shape[1]) for state in states):
        return NotImplemented  # torch says what is wrong.
    return kernel(data @ input_weight.t(), states[0] @ hidden_weight.t(), states[-1], *biases)


def lstm(gpu: Gpu, data: Tensor, states: Sequence[Tensor], *parameters: Any) -> Any:
    results = _fused(_aten._thnn_fused_lstm_cell, data, states, *parameters)
    return results if results is NotImplemented else results[:2]


def gru(gpu: Gpu, data: Tensor, hidden: Tensor, *parameters: Any) -> Any:
    results = _fused(_aten._thnn_fused_gru_cell, data, [hidden], *parameters)
    return results if results is NotImplemented else results[0]


def lstm_results(of_data: Tensor, of_hidden: Tensor, cell: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """torch's own shape rule fails without biases."""
    return tuple(like.new_empty(like.shape) for like in (cell, cell, of_data))


def gru_results(of_data: Tensor, of_hidden: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, ...]:
    batch, width = hidden.shape
    return hidden.new_empty(batch, width), hidden.new_empty(batch, _GRU_SAVED * width)


def gru_backward_results(gradient: Tensor, saved: Tensor, has_biases: bool) -> tuple[Any, ...]:
    batch, width = gradient.shape
    gates = [saved.new_empty(batch, _GRU_GATES * width) for _ in range(2)]
    biases = [saved.new_empty(_GRU_GATES * width) if has_biases else None for _ in range(2)]
    return *gates, saved.new_empty(batch, width), *biases
