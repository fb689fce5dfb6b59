"""cuDNN's recurrent layers, and CUDA's fused LSTM and GRU cells."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def rnn(**given: Any) -> tuple[object, ...]:
    output, hidden, *cell = _run_layers(given)
    return output, hidden, cell[0] if cell else None, 0, None


def rnn_backward(**given: Any) -> Any:
    """On a new thread, autograd is on, and has none of the hooks of the pass that we are in."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_differentiate, given).result()


def _run_layers(given: dict[str, Any]) -> Any:
    if given["dropout"] and given["train"] and given["num_layers"] > 1:
        raise NotImplementedError("backward could not replay the masks between the layers")
    layers = getattr(aten, _MODES[given["mode"]])
    state = given["hx"] if layers is not aten.lstm else [given["hx"], given["cx"]]
    has_biases = given["weight_stride0"] >= 4
    settings = given["weight"], has_biases, given["num_layers"], 0.0, given["train"]
    if given["batch_sizes"]:
        sizes = torch.tensor(given["batch_sizes"], device="cpu")
        return layers.data(given["input"], sizes, state, *settings, given["bidirectional"])
    return layers.input(
        given["input"], state, *settings, given["bidirectional"], given["batch_first"]
    )


def _differentiate(given: dict[str, Any]) -> tuple[object, ...]:
    # Copies, since tensors that were made below autograd cannot join a graph.
    names = [name for name in ("input", "hx", "cx") if given[name] is not None]
    leaves = {name: given[name].clone().requires_grad_() for name in names}
    weights = [weight.clone().requires_grad_() for weight in given["weight"]]
    results = _run_layers(given | leaves | {"weight": weights})
    grads = (given[name] for name in ("grad_output", "grad_hy", "grad_cy"))
    pairs = zip(results, grads, strict=False)
    total = torch.stack([(result * grad).sum() for result, grad in pairs if grad is not None]).sum()
    total.backward()  # type: ignore[no-untyped-call]
    of_state = [leaves[name].grad if name in leaves else None for name in ("input", "hx", "cx")]
    return *of_state, [weight.grad for weight in weights] if given["output_mask"][3] else []


def _with_biases(given: dict[str, Any]) -> list[Tensor]:
    sides = [(given[f"{side}_gates"], given[f"{side}_bias"]) for side in ("input", "hidden")]
    return [gates if bias is None else gates + bias for gates, bias in sides]


def lstm_cell(cx: Tensor, **given: Any) -> tuple[Tensor, ...]:
    enter, forget, new, leave = torch.add(*_with_biases(given)).chunk(4, 1)
    enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    cell = forget * cx + enter * new
    return leave * cell.tanh(), cell, torch.cat([enter, forget, new, leave], 1)


def lstm_cell_backward(cx: Tensor, cy: Tensor, workspace: Tensor, **given: Any) -> Any:
    enter, forget, new, leave = workspace.chunk(4, 1)
    of_hidden, of_cell = (0 if given[n] is None else given[n] for n in ("grad_hy", "grad_cy"))
    of_cell = of_cell + of_hidden * leave * (1 - cy.tanh() ** 2)
    parts = [
        of_cell * new * enter * (1 - enter),
        of_cell * cx * forget * (1 - forget),
        of_cell * enter * (1 - new**2),
        of_hidden * cy.tanh() * leave * (1 - leave),
    ]
    return (of_gates := torch.cat(parts, 1)), of_cell * forget, of_gates.sum(0)


def gru_cell(hx: Tensor, **given: Any) -> tuple[Tensor, ...]:
    inputs, hiddens = (gates.chunk(3, 1) for gates in _with_biases(given))
    reset, update = ((inputs[gate] + hiddens[gate]).sigmoid() for gate in (0, 1))
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return new + update * (hx - new), torch.cat([reset, update, new, hx, hiddens[2]], 1)


def gru_cell_backward(grad_hy: Tensor, workspace: Tensor, **_: Any) -> tuple[Tensor, ...]:
    reset, update, new, hx, from_hidden = workspace.chunk(5, 1)
    of_new = grad_hy * (1 - update) * (1 - new**2)
    of_reset = of_new * from_hidden * reset * (1 - reset)
    of_update = grad_hy * (hx - new) * update * (1 - update)
    of_input, of_hidden = (torch.cat([of_reset, of_update, n], 1) for n in (of_new, of_new * reset))
    return of_input, of_hidden, grad_hy * update, of_input.sum(0), of_hidden.sum(0)


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "_cudnn_rnn": rnn,
    "_cudnn_rnn_backward": rnn_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
}
