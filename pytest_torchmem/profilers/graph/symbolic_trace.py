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
from pytest_torchmem.profilers.graph.recorded_run import NodeSpan, OperatorRecord, RecordedRun
from pytest_torchmem.simulation.fake.fake_tensors import FakeTensors
from pytest_torchmem.torch_compat.modules import has_forward_hooks


def trace_symbolically(run: RecordedRun) -> tuple[fx.GraphModule, list[NodeSpan]] | None:
    """A graph of the model, and the places of its nodes in the finished ``run``."""
    # A hook would be called again, and with proxies.
    if not has_forward_hooks(run.model):
        # Code that meets a proxy can fail in any way, and all ways mean the same.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph_module = _trace(run)
            replay = RecordedRun(graph_module, run.arguments)
            interpreter = RecordingInterpreter(replay, graph_module.graph)
            with replay.recording() as call:
                interpreter.call(call)
            if spans := _match_spans(interpreter.spans, _operators_of(replay), _operators_of(run)):
                return graph_module, spans
    return None


def _trace(run: RecordedRun) -> fx.GraphModule:
    bound = inspect.signature(run.model.forward).bind(*run.arguments.args, **run.arguments.kwargs)
    bound.apply_defaults()
    settings = {
        name: value
        for name, value in bound.arguments.items()
        if isinstance(value, bool | int | float | str | None)
    }
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    with (
        torch.compiler.set_stance("force_eager"),
        FakeTensors().swapped_into(run.model, run.arguments),
    ):
        graph = tracer.trace(run.model, settings)
    # Each setting leaves a renamed placeholder and a check of its value; neither is the model's.
    placeholders = list(graph.find_nodes(op="placeholder"))
    for name, node in zip(bound.arguments, placeholders, strict=True):
        if name in settings:
            _erase_users(node)
            node.target = name
    return fx.GraphModule(run.model, graph, type(run.model).__name__)


def _erase_users(node: fx.Node) -> None:
    for user in list(node.users):
        _erase_users(user)
        node.graph.erase_node(user)


def _operators_of(run: RecordedRun) -> list[OperatorRecord]:
    """Without the detaching that comes of autograd's saving, which a graph may do otherwise."""
    return [record for record in run.forward if record.signature[0] != "aten::detach"]


def _match_spans(
    spans: list[NodeSpan], replayed: list[OperatorRecord], real: list[OperatorRecord]
) -> list[NodeSpan] | None:
    if [record.signature for record in replayed] != [record.signature for record in real]:
        return None
    positions = [record.position for record in replayed]
    firsts = [bisect_left(positions, span.start or 0) for span in spans]
    return [
        span._replace(start=real[first].start if first < following else None)
        for span, first, following in zip(spans, firsts, [*firsts[1:], len(real)], strict=True)
    ]
