"""One recorded run of a model, reduced to plain values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from pytest_torchmem.analysis.flops.elementwise import elementwise_flops
from pytest_torchmem.events import Enter, Operator, Scope, Storage
from pytest_torchmem.profilers.graph.recorder import GraphRecorder
from pytest_torchmem.recording.tracking.containers import as_shapes, tensors_in
from pytest_torchmem.simulation.fake.collectives import bytes_sent
from pytest_torchmem.simulation.fake.dispatch_mode import OperatorCall
from pytest_torchmem.simulation.fake.restore_state import holds_state


class ModelArguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class OperatorRecord(NamedTuple):
    """What one operator did, beyond what the events tell."""

    start: int
    """Where in the events it starts, with any FLOP rule that leads up to it."""
    position: int
    """Where in the events it has run."""
    signature: tuple[str, object]
    elementwise: int
    communication: int | None
    reads: tuple[Storage, ...]


class NodeSpan(NamedTuple):
    """The events of a run that belong to one node of the graph."""

    node: fx.Node
    start: int | None
    """Where in the events its work starts, if it has any. It lasts until another's starts."""
    output: int


class RecordedRun:
    """The events of a model's forward and backward pass, and a record of each operator."""

    def __init__(self, model: nn.Module, arguments: ModelArguments) -> None:
        self.model = model
        self.arguments = arguments
        self.recorder = GraphRecorder(model, arguments, self._on_operator)
        self.events = self.recorder.log.events
        self.forward: list[OperatorRecord] = []
        self.backward: list[OperatorRecord] = []
        self.forward_end: int | None = None
        self.parameters: set[Storage] = set()
        self.layer_names: dict[int | None, str] = {}
        self.on_forward: Callable[[OperatorCall, OperatorRecord], None] = lambda call, record: None
        self._searched = 0

    @property
    def collectives(self) -> list[OperatorRecord]:
        return [
            record for record in self.forward + self.backward if record.communication is not None
        ]

    @contextmanager
    def recording(self) -> Iterator[ModelArguments]:
        """Yields the arguments, with fake tensors in them."""
        recorder = self.recorder
        with recorder:
            weights = map(recorder.fakes.of, self.model.parameters())
            self.parameters.update(recorder.storages.storages_of(weights))
            for name, module in self.model.named_modules():
                self.layer_names[recorder.layer_of(module)] = name
            yield recorder.fakes.within(self.arguments)

    def finish(self, output: object) -> None:
        """Ends the forward pass, and runs the backward pass."""
        self.forward_end = len(self.events)
        self.recorder.run_backward(outputs_in(output))

    def _on_operator(self, call: OperatorCall) -> None:
        results = tensors_in(call.result)
        shapes = as_shapes(results)
        is_forward = self.forward_end is None
        # A tracer turns x += y into x + y, which is the same work.
        signature = call.name.removesuffix("_"), shapes
        record = OperatorRecord(
            start=self._find_start(),
            position=len(self.events) - 1,
            signature=signature,
            elementwise=_elementwise(call, results) if is_forward else 0,
            communication=bytes_sent(call),
            reads=() if getattr(call.operator, "is_view", False) else call.reads,
        )
        (self.forward if is_forward else self.backward).append(record)
        if is_forward:
            self.on_forward(call, record)

    def _find_start(self) -> int:
        """The first operator or rule that began since the last operator ran."""
        fresh = range(self._searched, len(self.events))
        self._searched = fresh.stop
        return next(position for position in fresh if _starts_operator(self.events[position]))


def outputs_in(output: object) -> list[torch.Tensor]:
    """Each tensor once, even from inside a cache object or a distribution."""

    def opens(value: object) -> bool:
        return holds_state(value) or isinstance(value, torch.distributions.Distribution)

    return list({id(tensor): tensor for tensor in tensors_in(output, opens)}.values())


def bytes_in(value: object) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in outputs_in(value))


def _starts_operator(event: object) -> bool:
    return type(event) is Operator or (type(event) is Enter and event.scope is Scope.FLOP_RULE)


def _elementwise(call: OperatorCall, results: list[torch.Tensor]) -> int:
    involved = results + call.tensors
    if not results or not any(t.is_floating_point() or t.is_complex() for t in involved):
        return 0
    return elementwise_flops(
        call.name,
        results[0].shape,
        as_shapes(tuple(call.args)),
        is_pointwise=torch.Tag.pointwise in getattr(call.operator, "tags", ()),
    )
