"""A graph of the operators that a run dispatches, for models that FX cannot follow.

It is the graph that ``make_fx`` gives, but written during the very run that is measured. Replaying
an exported or traced graph would lose checkpointing, custom gradients and rules for functions.
"""

import inspect
from collections.abc import Mapping
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from pytest_torchmem.profilers.graph.recorder import GraphRecorder, NodeSpan, bytes_in, outputs_in
from pytest_torchmem.simulation.fake.dispatch_mode import OperatorCall

_LITERALS = (bool, int, float, complex, str, type(None))
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


def record_operator_graph(recorder: GraphRecorder) -> tuple[fx.GraphModule, list[NodeSpan]]:
    """Runs the model as it is, forward and backward."""
    builder = _GraphBuilder(recorder)
    with recorder:
        args, kwargs = recorder.fakes.within((recorder.args, recorder.kwargs))
        for name, value in _named_inputs(recorder).items():
            builder.add_input(name, value)
        recorder.on_operator = builder.add_operator
        output = recorder.model(*args, **kwargs)
        builder.add_output(output)
        recorder.run_backward(output)
    return builder.finish()


class _GraphBuilder:
    """Adds a node to an FX graph for each operator, as the model runs."""

    def __init__(self, recorder: GraphRecorder) -> None:
        self._fakes = recorder.fakes
        self._graph = fx.Graph()
        self._spans: dict[fx.Node, NodeSpan] = {}
        self._nodes: Any = WeakIdKeyDictionary()
        state = [*recorder.model.named_parameters(), *recorder.model.named_buffers()]
        self._names = {id(tensor): name for name, tensor in state}
        self._attributes: dict[str, object] = {}

    def add_input(self, name: str, value: object) -> None:
        tensors = outputs_in(value)
        for index, tensor in enumerate(tensors):
            label = name if tensor is value else f"{name}_{index}"
            node = self._add_span(self._graph.placeholder(label), tensor)
            self._nodes.setdefault(self._fakes.of(tensor), node)

    def add_operator(self, call: OperatorCall, start: int) -> None:
        args, kwargs = self._argument(tuple(call.args)), self._argument(call.kwargs)
        # The names of attention's kernels would not fit in a table.
        name = "attention" if "_dot_product_" in call.name else call.name.partition("::")[2]
        node = self._graph.create_node("call_function", call.operator, args, kwargs, name)
        self._remember(call.result, self._add_span(node, call.result, start), ())

    def add_output(self, output: object) -> None:
        self._add_span(self._graph.output(self._argument(_plain(output))), output)

    def finish(self) -> tuple[fx.GraphModule, list[NodeSpan]]:
        # Autograd detaches what it saves. Those are not the model's own steps.
        for node in reversed(self._graph.nodes):
            if node.target is torch.ops.aten.detach.default and not node.users:
                del self._spans[node]
                self._graph.erase_node(node)
        return fx.GraphModule(self._attributes, self._graph), list(self._spans.values())

    def _add_span(self, node: fx.Node, value: object, start: int | None = None) -> fx.Node:
        self._spans[node] = NodeSpan(node, start, bytes_in(value))
        return node

    def _remember(self, result: object, node: fx.Node, path: tuple[int, ...]) -> None:
        if isinstance(result, torch.Tensor):
            self._nodes[result] = (node, path) if path else node
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._remember(part, node, (*path, index))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._node_of(value)
        if isinstance(value, tuple | list):
            parts = [self._argument(part) for part in value]
            return parts if isinstance(value, list) else tuple(parts)
        if isinstance(value, Mapping):
            return {key: self._argument(part) for key, part in value.items()}
        return value if isinstance(value, _LITERALS + _TORCH_LITERALS) else self._attribute(value)

    def _node_of(self, tensor: torch.Tensor) -> fx.Node:
        known = self._nodes.get(tensor)
        if known is None:
            node = self._attribute(self._fakes.originals.get(id(tensor), tensor))
        elif isinstance(known, fx.Node):
            return known
        else:
            # One of several results gets a node of its own once it is used.
            node, path = known
            for index in path:
                node = self._add_span(self._graph.call_function(getitem, (node, index)), tensor)
        self._nodes[tensor] = node
        return node

    def _attribute(self, value: object) -> fx.Node:
        name = self._names.get(id(value), f"_constant{len(self._attributes)}")
        self._attributes[name] = value
        return self._add_span(self._graph.get_attr(name), value)


def _named_inputs(recorder: GraphRecorder) -> dict[str, object]:
    """By the names that ``forward`` gives them, where it does."""
    try:
        parameters = list(inspect.signature(recorder.model.forward).parameters.values())
    except ValueError:  # As for TorchScript.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += (f"input_{index}" for index in range(len(names), len(recorder.args)))
    return dict(zip(names, recorder.args, strict=False)) | dict(recorder.kwargs)


def _plain(output: object) -> object:
    """The output in the containers that a graph can build; other objects become tuples."""
    if isinstance(output, (torch.Tensor, *_LITERALS)):
        return output
    if isinstance(output, tuple | list):
        return list(map(_plain, output)) if isinstance(output, list) else tuple(map(_plain, output))
    if isinstance(output, Mapping) and all(isinstance(key, _LITERALS) for key in output):
        return {key: _plain(part) for key, part in output.items()}
    return tuple(outputs_in(output))
