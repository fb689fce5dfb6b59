"""``profile_graph``: checks its arguments, records the model, and explains a failure."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from traceback import walk_tb
from types import FrameType
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import SourceLine
from pytest_torchmem.measurement import Measurement, MeasureOptions
from pytest_torchmem.profilers.graph.interpreter import RecordingInterpreter, line_of
from pytest_torchmem.profilers.graph.node_figures import figures_by_node
from pytest_torchmem.profilers.graph.operator_graph import record_operator_graph
from pytest_torchmem.profilers.graph.recorder import GraphRecorder, NodeSpan
from pytest_torchmem.profilers.graph.results import GraphProfile
from pytest_torchmem.profilers.graph.symbolic_trace import trace_symbolically
from pytest_torchmem.profilers.measure import checked_name
from pytest_torchmem.profilers.simulate import refuse_in_simulation
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.frames import is_user_code
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.simulation.fake.call_stack import describe_line
from pytest_torchmem.text.tables import shorten
from pytest_torchmem.torch_compat.dispatcher import name_of
from pytest_torchmem.torch_compat.modes import NEEDS_VALUES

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
    return profile_graph_with(MeasureOptions(), model, args, kwargs, name)


def profile_graph_with(
    options: MeasureOptions,
    model: nn.Module,
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None,
    name: str | None,
) -> GraphProfile:
    """`profile_graph`, with the plugin's options."""
    if not isinstance(model, nn.Module):
        hint = " Pass its .module()." if isinstance(model, ExportedProgram) else ""
        kind = type(model).__name__
        raise TypeError(f"profile_graph takes an nn.Module first, not a {kind}.{hint}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must map names to arguments; it is a {type(kwargs).__name__}.")
    refuse_in_simulation("profile_graph")
    name = checked_name("graph" if name is None else name)
    run = GraphRecorder(model, args, dict(kwargs or {}))
    # This is no real work, so a measurement that is running must not count it.
    with PROFILER.excluded():
        return untraced(_profile, name, run, Analysis(flops=True, timeline=options.timeline))


def _profile(name: str, run: GraphRecorder, analysis: Analysis) -> GraphProfile:
    try:
        graph_module, spans = _record_with_graph(run)
    finally:
        run.clean_up()
    nodes = figures_by_node(run, spans)
    for span, figures in zip(spans, nodes, strict=True):
        span.node.meta["torchmem"] = figures
    return GraphProfile(tuple(nodes), graph_module, _measurement(name, run, analysis))


def _record_with_graph(run: GraphRecorder) -> tuple[fx.GraphModule, list[NodeSpan]]:
    """Records the run, and finds a graph for it."""
    interpreter = None
    try:
        if not isinstance(run.model, fx.GraphModule):
            operators = record_operator_graph(run)
            return trace_symbolically(run) or operators
        graph_module = _copy_of(run.model)
        interpreter = RecordingInterpreter(run, graph_module.graph)
        with run:
            output = interpreter.forward()
            run.run_backward(output)
        return graph_module, interpreter.spans
    except MeasurementError:
        raise
    except Exception as error:
        raise _explain(error, interpreter.running if interpreter else None) from error


def _copy_of(graph_module: fx.GraphModule) -> fx.GraphModule:
    """A copy whose nodes can take the results. It shares the original's layers and tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Copying an exported graph trips torch's own deprecations.
        return fx.GraphModule(graph_module, copy.deepcopy(graph_module.graph))


def _explain(error: Exception, node: fx.Node | None) -> MeasurementError:
    """Says why the model cannot run on fake tensors, and where."""
    if isinstance(error, NEEDS_VALUES):
        reason = f"it needs their values, for {name_of(error.func)}"
    else:
        summary = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {shorten(summary, 300)}"
    parts = [f"the model failed on tensors without data: {reason}"]
    if node is not None:
        parts.append(f"  in node {node.name}")
    line = _last_line(error, is_user_code) or (node and line_of(node))
    if line := line or _last_line(error, _is_forward):
        parts.append(f"  at {describe_line(line)}")
    parts.append("If it runs on real ones, use measure, which follows any code.")
    return MeasurementError("\n".join(parts))


def _last_line(error: Exception, wanted: Callable[[FrameType], bool]) -> SourceLine | None:
    innermost_first = reversed(list(walk_tb(error.__traceback__)))
    lines = (SourceLine(f.f_code.co_filename, n) for f, n in innermost_first if wanted(f))
    return next(lines, None)


def _is_forward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" and os.path.exists(frame.f_code.co_filename)


def _measurement(name: str, run: GraphRecorder, analysis: Analysis) -> Measurement:
    """The totals and layers, with ``None`` for the figures that this run cannot know."""
    analysis.feed(run.log.events)
    measured = analysis.measurement(name, analysis.step_figures())
    layers = {path: replace(layer, **_NO_OPTIMIZER) for path, layer in measured.layers.items()}
    own = replace(measured, layers=layers, devices={}, workspace=None, **_NO_OPTIMIZER)
    return replace(own, devices={own.device: own})
