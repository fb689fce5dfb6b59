"""``profile_graph``."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.measurement import Measurement, MeasureOptions
from pytest_torchmem.profilers.graph.errors import explain
from pytest_torchmem.profilers.graph.interpreter import RecordingInterpreter
from pytest_torchmem.profilers.graph.node_figures import figures_by_node
from pytest_torchmem.profilers.graph.operator_graph import record_operator_graph
from pytest_torchmem.profilers.graph.recorded_run import ModelArguments, NodeSpan, RecordedRun
from pytest_torchmem.profilers.graph.results import GraphProfile
from pytest_torchmem.profilers.graph.symbolic_trace import trace_symbolically
from pytest_torchmem.profilers.measure import checked_name
from pytest_torchmem.profilers.simulate import refuse_in_simulation
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.tracer import untraced

_NO_OPTIMIZER: dict[str, Any] = {"optimizer": None, "flops_optimizer": None}


def profile_graph(
    model: nn.Module,
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    name: str | None = None,
) -> GraphProfile:
    """The FLOPs and memory of ``model(*args, **kwargs)`` and its backward pass, node by node.

    It runs on tensors without data, so the model may be of any size, and is left as it was.
    Backward runs from all outputs that need a gradient.
    """
    return profile_call(MeasureOptions(), model, args, kwargs, name)


def profile_call(
    options: MeasureOptions,
    model: nn.Module,
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None,
    name: str | None,
) -> GraphProfile:
    """`profile_graph`, with the plugin's options."""
    if not isinstance(model, nn.Module):
        hint = " Pass its .module()." if isinstance(model, ExportedProgram) else ""
        raise TypeError(
            f"profile_graph takes an nn.Module first, not a {type(model).__name__}.{hint}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must map names to arguments; it is a {type(kwargs).__name__}.")
    refuse_in_simulation("profile_graph")
    name = checked_name("graph" if name is None else name)
    run = RecordedRun(model, ModelArguments(args, dict(kwargs or {})))
    # This is no real work, so a measurement that is running must not count it.
    with PROFILER.excluded():
        return untraced(_profile, name, run, Analysis(flops=True, timeline=options.timeline))


def _profile(name: str, run: RecordedRun, analysis: Analysis) -> GraphProfile:
    try:
        graph_module, spans = _record_with_graph(run)
    finally:
        run.recorder.clean_up()
    nodes = figures_by_node(run, spans)
    for span, figures in zip(spans, nodes, strict=True):
        span.node.meta["torchmem"] = figures
    return GraphProfile(tuple(nodes), graph_module, _measurement(name, run, analysis))


def _record_with_graph(run: RecordedRun) -> tuple[fx.GraphModule, list[NodeSpan]]:
    """Records the run, and finds a graph for it."""
    interpreter = None
    try:
        if not isinstance(run.model, fx.GraphModule):
            operators = record_operator_graph(run)
            return trace_symbolically(run) or operators
        graph_module = _copy_of(run.model)
        interpreter = RecordingInterpreter(run, graph_module.graph)
        with run.recording() as call:
            output = interpreter.call(call)
            run.finish(output)
        return graph_module, interpreter.spans
    except MeasurementError:
        raise
    except Exception as error:
        raise explain(error, interpreter.running if interpreter else None) from error


def _copy_of(graph_module: fx.GraphModule) -> fx.GraphModule:
    """A copy whose nodes can take the results. It shares the original's layers and tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Copying an exported graph trips torch's own deprecations.
        return fx.GraphModule(graph_module, copy.deepcopy(graph_module.graph))


def _measurement(name: str, run: RecordedRun, analysis: Analysis) -> Measurement:
    analysis.feed(run.events)
    measured = analysis.measurement(name, analysis.step())
    sent = [record.communication or 0 for record in run.collectives]
    figures: dict[str, Any] = {"workspace": None, "communication": sum(sent) if sent else None}
    layers = {path: replace(layer, **_NO_OPTIMIZER) for path, layer in measured.layers.items()}
    own = replace(measured, layers=layers, devices={}, **figures, **_NO_OPTIMIZER)
    return replace(own, devices={own.device: own})
