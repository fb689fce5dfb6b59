"""The graph from ``symbolic_trace``, if it does just what the model did.

It reads better than a graph of operators, with one node for each of torch's layers. But a symbolic
trace can take a wrong branch without any error, so its operators are compared first.
"""

import inspect
import warnings
from bisect import bisect_left
from contextlib import suppress

import torch
from torch import fx

from pytest_torchmem.profilers.graph.interpreter import RecordingInterpreter
from pytest_torchmem.profilers.graph.recorder import GraphRecorder, NodeSpan, OperatorRecord
from pytest_torchmem.simulation.fake.fake_tensors import FakeTensors
from pytest_torchmem.torch_compat.modules import has_forward_hooks


def trace_symbolically(run: GraphRecorder) -> tuple[fx.GraphModule, list[NodeSpan]] | None:
    """A graph of the model, and where its nodes are in the events of the finished ``run``."""
    # A hook would be called again, and with proxies.
    if not has_forward_hooks(run.model):
        # Code that meets a proxy can raise anything, and every error means that FX cannot trace it.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph_module = _trace(run)
            replay = GraphRecorder(graph_module, run.args, run.kwargs)
            interpreter = RecordingInterpreter(replay, graph_module.graph)
            with replay:
                interpreter.forward()
            if spans := _match_spans(interpreter.spans, _operators_of(replay), _operators_of(run)):
                return graph_module, spans
    return None


def _trace(run: GraphRecorder) -> fx.GraphModule:
    bound = inspect.signature(run.model.forward).bind(*run.args, **run.kwargs)
    bound.apply_defaults()
    constants = {
        name: value
        for name, value in bound.arguments.items()
        if isinstance(value, bool | int | float | str | None)
    }
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    on_fake_tensors = FakeTensors().swapped_into(run.model, (run.args, run.kwargs))
    with torch.compiler.set_stance("force_eager"), on_fake_tensors:
        graph = tracer.trace(run.model, constants)
    # Each constant leaves a renamed placeholder and a check of its value; neither is the model's.
    placeholders = list(graph.find_nodes(op="placeholder"))
    for name, node in zip(bound.arguments, placeholders, strict=True):
        if name in constants:
            _erase_users(node)
            node.target = name
    return fx.GraphModule(run.model, graph, type(run.model).__name__)


def _erase_users(node: fx.Node) -> None:
    for user in list(node.users):
        _erase_users(user)
        node.graph.erase_node(user)


def _operators_of(run: GraphRecorder) -> list[OperatorRecord]:
    """Without ``detach``: autograd calls it to save tensors, and a graph may save others."""
    # A tracer turns x += y into x + y, which is the same work.
    renamed = (record._replace(name=record.name.removesuffix("_")) for record in run.operators)
    return [record for record in renamed if record.name != "aten::detach"]


def _match_spans(
    spans: list[NodeSpan], replayed: list[OperatorRecord], real: list[OperatorRecord]
) -> list[NodeSpan] | None:
    if [(r.name, r.result_shapes) for r in replayed] != [(r.name, r.result_shapes) for r in real]:
        return None
    ends = [record.end for record in replayed]
    firsts = [bisect_left(ends, span.start or 0) for span in spans]
    return [
        span._replace(start=real[first].start if first < following else None)
        for span, first, following in zip(spans, firsts, [*firsts[1:], len(real)], strict=True)
    ]
