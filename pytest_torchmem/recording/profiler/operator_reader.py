"""Translates one of the profiler's operators into the events that start it."""

import re
from collections.abc import Callable, Container, Hashable
from functools import cache
from typing import Any

import torch

from pytest_torchmem import notes
from pytest_torchmem.events import Arguments, BackwardNode, Event, Flops, Operator
from pytest_torchmem.recording.devices.supported import supported_name
from pytest_torchmem.recording.distributed.collectives import NAMESPACE, Collectives
from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.dispatcher import bind_to_schema
from pytest_torchmem.torch_compat.flop_formulas import apply_formula, registered_formulas
from pytest_torchmem.torch_compat.profiler import FlatEvent, ProfilerEvent, TensorMetadata
from pytest_torchmem.torch_compat.tensors import DENSE_LAYOUTS

_reads_lists = cache(re.compile("conv|rnn_backward").search)
"""Whether an operator's FLOP rule reads an argument that is a list of numbers."""
_is_compressed = cache(re.compile(r"sparse_(csr|csc|bsr|bsc|compressed)").search)


class OperatorReader:
    """Reads as little of each operator as the FLOP rules need, since every read is slow."""

    def __init__(
        self,
        needs_shapes: Callable[[str], bool] | None,
        user_rules: Container[Hashable],
        collectives: Collectives,
    ) -> None:
        self._with_shapes = needs_shapes is not None
        self._needs_shapes = cache(needs_shapes or (lambda name: False))
        self._user_rules = user_rules
        self._collectives = collectives
        self.without_arguments = cache(self._without_arguments)

    def _without_arguments(self, name: str) -> Operator | None:
        """The event for a built-in operator whose arguments are not needed, otherwise ``None``."""
        needs_shapes = self._needs_shapes(name) or name in registered_formulas()
        if name.startswith("aten::") and not (needs_shapes or _is_compressed(name)):
            return Operator(name)
        return None

    def start_of(
        self, name: str, item: ProfilerEvent, flat_events: Callable[[], dict[int, FlatEvent]]
    ) -> list[Event]:
        fields = item.extra_fields
        # An event of the other scope only repeats the backward node around it.
        if fields.scope != profiler.OPERATOR_SCOPE:
            return []
        if name.startswith(profiler.NODE_PREFIX):
            name, sequence = name.removeprefix(profiler.NODE_PREFIX), fields.sequence_number
            if sequence < 0 and name != profiler.LEAF_NODE:
                sequence = _sequence_behind_hooks(name, item)
            return [BackwardNode(name, sequence)]
        if name.startswith(NAMESPACE):
            return list(self._collectives.start_of(name, fields.inputs))
        arguments = None
        if self._needs_shapes(name):
            values = fields.inputs
            # The tree leaves out lists of numbers. Fetching them costs, so only where they count.
            if _reads_lists(name) or name in self._user_rules:
                lists = flat_events()[item.correlation_id].concrete_inputs()
                values = [b if a is None else a for a, b in zip(values, lists, strict=True)]
            arguments = self._arguments(name, item.overload_name, values)
        start: list[Event] = [Operator(name, fields.sequence_number, arguments)]
        if self._with_shapes and arguments is None and name in registered_formulas():
            start.append(_by_formula(name, item, flat_events()[item.correlation_id]))
        if self._with_shapes and _is_compressed(name):
            start.append(notes.KEPT_ALIVE)
        return start

    def _arguments(self, name: str, overload: str, values: list[object]) -> Arguments:
        tensors: list[TensorMetadata] = []
        positional = tuple(_as_shapes(values, tensors))
        keywords: dict[str, Any] = {}
        if name in self._user_rules:
            positional, keywords = bind_to_schema(name, overload or "default", positional, {})
        device = supported_name(tensors[0].device) if tensors else "cpu"
        in_place = name.endswith(("_", "_inplace")) or "out" in overload
        return Arguments(
            positional,
            keywords,
            device,
            sparse=any(tensor.layout not in DENSE_LAYOUTS for tensor in tensors),
            needs_output=not in_place and device != "meta",
        )


def _by_formula(name: str, item: ProfilerEvent, flat: FlatEvent) -> Flops:
    """For a call from C++, whose result we do not see. One from Python has been counted."""
    recorded = zip(item.extra_fields.inputs, flat.concrete_inputs(), strict=True)
    values = [b if a is None else a for a, b in recorded]
    bound = bind_to_schema(name, item.overload_name or "default", _on_meta(values), {})
    devices = (supported_name(one.device) for one in values if type(one) is TensorMetadata)
    return Flops(name, next(devices, "cpu"), apply_formula(name, *bound, None))


def _on_meta(value: object) -> Any:
    if type(value) is TensorMetadata:
        return torch.empty(value.sizes, dtype=value.dtype, device="meta")
    return list(map(_on_meta, value)) if type(value) is list else value


def _sequence_behind_hooks(name: str, node: ProfilerEvent) -> int:
    """The profiler copies a node's number from the call inside, unless a hook's work came first."""
    calls = (child for child in node.children if child.name == name)
    return next((call.extra_fields.sequence_number for call in calls), -1)


def _as_shapes(value: object, tensors: list[TensorMetadata]) -> Any:
    if type(value) is TensorMetadata:
        tensors.append(value)
        return torch.Size(value.sizes)
    return [_as_shapes(part, tensors) for part in value] if type(value) is list else value
