"""Records one forward and backward pass of a model on fake tensors, for ``profile_graph``."""

import gc
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from pytest_torchmem import notes
from pytest_torchmem.analysis.flops.elementwise import elementwise_flops
from pytest_torchmem.analysis.flops.registry import USER_RULES
from pytest_torchmem.events import Enter, Operator, Scope, Storage
from pytest_torchmem.recording.garbage_collection import pause_gc
from pytest_torchmem.recording.recorder import Recorder
from pytest_torchmem.recording.tracking.containers import as_shapes, tensors_in
from pytest_torchmem.simulation.fake.dispatch_mode import OperatorCall, RecordingMode
from pytest_torchmem.simulation.fake.event_log import EventLog
from pytest_torchmem.simulation.fake.restore_state import clear_leaked_fakes, holds_state
from pytest_torchmem.simulation.fake.storages import FakeStorages
from pytest_torchmem.simulation.patches.libraries import without_compilers


class OperatorRecord(NamedTuple):
    """What one operator of the forward pass did, beyond what the events tell."""

    start: int
    """Where in the events it starts, with any FLOP rule that leads up to it."""
    end: int
    """Where in the events it has run."""
    name: str
    result_shapes: object
    elementwise_flops: int
    reads: tuple[Storage, ...]


class NodeSpan(NamedTuple):
    """The events of a run that belong to one node of the graph."""

    node: fx.Node
    start: int | None
    """Where in the events its work starts, if it has any. It lasts until another's starts."""
    output_bytes: int


class GraphRecorder(Recorder):
    """In its block the model holds fake tensors. It keeps all the events, in ``log``."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        self.log = EventLog()
        self._mode = RecordingMode(self.log, FakeStorages(self.log.emit), self._on_operator)
        self.fakes = self._mode.fakes
        self.operators: list[OperatorRecord] = []
        self.on_operator: Callable[[OperatorCall, int], None] | None = None
        """Gets each operator of the forward pass, and where in the events it starts."""
        self.forward_end: int | None = None
        super().__init__([model], self.log.emit, self._mode.storages, USER_RULES)

    def _start(self, undo: ExitStack, to_track: Iterable[object]) -> None:
        model, inputs = self.model, (self.args, self.kwargs)
        undo.enter_context(without_compilers())
        undo.enter_context(self.fakes.swapped_into(model, inputs))
        undo.callback(pause_gc())
        undo.callback(self.storages.close)
        self.tracked.track([*to_track, *map(self.fakes.of, tensors_in(inputs, holds_state))])
        self.weights = set(self.storages.storages_of(map(self.fakes.of, model.parameters())))
        self.layer_names = {self.layer_of(module): name for name, module in model.named_modules()}
        self._modes = undo.enter_context(ExitStack())
        self._modes.enter_context(self._mode.intercepting())
        self._modes.enter_context(self._mode)

    def _finish(self) -> None:
        self._modes.close()  # Otherwise our last scan of the model would be recorded as its work.
        self.end_step()
        self.emit(notes.GRAPH_ESTIMATE)
        if elsewhere := sorted(self.fakes.devices - {"cpu", "meta"}):
            self.emit(notes.CPU_KERNELS.format(devices=" and ".join(elsewhere)))

    def run_backward(self, output: object) -> None:
        """Ends the forward pass, and differentiates the sum of all outputs that need a gradient."""
        self.forward_end = len(self.log.events)
        outputs = [tensor for tensor in outputs_in(output) if tensor.requires_grad]
        if outputs and torch.is_grad_enabled():
            self.log.log_all_nodes_of(outputs)
            torch.autograd.backward(outputs, [y.new_ones(()).expand_as(y) for y in outputs])

    def clean_up(self) -> None:
        """Call this after dropping all that the run computed. It notes fake tensors that remain."""
        self.fakes.forget()
        torch.clear_autocast_cache()
        if alive := self._mode.storages.allocated:  # Searching is slow, so it is the last resort.
            clear_leaked_fakes(self.fakes.mode)
            gc.collect()
        if alive:
            self.emit(notes.LEAKED_FAKES)

    def layer_of(self, module: nn.Module) -> int | None:
        owner = self.tracked.find(module)
        return owner.layer if owner else None

    def _on_operator(self, call: OperatorCall) -> None:
        if self.forward_end is not None:
            return
        events, results = self.log.events, tensors_in(call.result)
        since_last = range(self.operators[-1].end + 1 if self.operators else 0, len(events))
        record = OperatorRecord(
            start=next(position for position in since_last if _starts_operator(events[position])),
            end=len(events) - 1,
            name=call.name,
            result_shapes=as_shapes(results),
            elementwise_flops=_elementwise_flops(call, results),
            reads=() if getattr(call.operator, "is_view", False) else call.reads,
        )
        self.operators.append(record)
        if self.on_operator:
            self.on_operator(call, record.start)


def outputs_in(output: object) -> list[torch.Tensor]:
    """Each tensor once, even from inside a cache object or a distribution."""

    def opens(value: object) -> bool:
        return holds_state(value) or isinstance(value, torch.distributions.Distribution)

    return list({id(tensor): tensor for tensor in tensors_in(output, opens)}.values())


def bytes_in(value: object) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in outputs_in(value))


def _starts_operator(event: object) -> bool:
    return type(event) is Operator or (type(event) is Enter and event.scope is Scope.FLOP_RULE)


def _elementwise_flops(call: OperatorCall, results: list[torch.Tensor]) -> int:
    involved = results + call.tensors
    if not results or not any(t.is_floating_point() or t.is_complex() for t in involved):
        return 0
    shapes = as_shapes(tuple(call.args))
    is_pointwise = torch.Tag.pointwise in getattr(call.operator, "tags", ())
    return elementwise_flops(call.name, results[0].shape, shapes, is_pointwise=is_pointwise)
