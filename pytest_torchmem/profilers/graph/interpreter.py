"""Runs an FX graph on fake tensors, noting where in the events each node begins."""

import inspect
import re
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from pytest_torchmem.events import Enter, Leave, Scope, SourceLine
from pytest_torchmem.profilers.graph.recorder import GraphRecorder, NodeSpan, bytes_in

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = str(torch.__path__[0])


class RecordingInterpreter(fx.Interpreter):
    """Fills ``spans``, and reports the modules and lines that the graph was traced from."""

    def __init__(self, recorder: GraphRecorder, graph: fx.Graph) -> None:
        super().__init__(recorder.model, graph=graph)
        self.extra_traceback = False
        self.spans: list[NodeSpan] = []
        self.running: fx.Node | None = None
        self._recorder, self._log = recorder, recorder.log
        self._scopes: list[tuple[str, int]] = []

    def forward(self) -> Any:
        """Like calling the model on its inputs. Call it inside the recorder's block."""
        args, kwargs = self._recorder.fakes.within((self._recorder.args, self._recorder.kwargs))
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        self._log.emit(Enter(Scope.MODULE, self._recorder.layer_of(self.module)))
        output = self.run(*bound.args, *bound.kwargs.values())
        self._log.emit(Leave(Scope.MODULE))
        self.env.clear()
        self.running = None
        return output

    def run_node(self, node: fx.Node) -> Any:
        self.running = node
        if node.op != "get_attr":
            self._enter_modules(node)
        self._log.pin(line_of(node))
        start = len(self._log.events)
        result = super().run_node(node)
        self.spans.append(NodeSpan(node, start, bytes_in(result)))
        return result

    def _enter_modules(self, node: fx.Node) -> None:
        """Tracing has inlined the modules around a node; their layers still get its figures."""
        scopes = []
        for key, path in module_stack(node).items():
            if path and (node.op, node.target) != ("call_module", path):
                with suppress(AttributeError):
                    layer = self._recorder.layer_of(self.module.get_submodule(path))
                    scopes += [] if layer is None else [(key, layer)]
        while self._scopes != scopes[: len(self._scopes)]:
            self._scopes.pop()
            self._log.emit(Leave(Scope.MODULE))
        self._log.emit(*(Enter(Scope.MODULE, layer) for _, layer in scopes[len(self._scopes) :]))
        self._scopes = scopes


def module_stack(node: fx.Node) -> dict[str, str]:
    """The names of the modules that were running as the node was traced, by call."""
    stack = {} if node.op == "output" else node.meta.get("nn_module_stack") or {}
    return {key: path for key, (path, _) in stack.items()}


def line_of(node: fx.Node) -> SourceLine | None:
    """The innermost line outside torch, if the tracer has kept any."""
    frames = reversed(_FRAME.findall(node.stack_trace or ""))
    return next((SourceLine(f, int(n)) for f, n in frames if not f.startswith(_TORCH)), None)
