"""Finds which of the user's variables lead to the tensors that a block has left alive."""

import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import CO_OPTIMIZED
from types import ModuleType
from typing import TypeAlias

import torch

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.steps import Step
from pytest_torchmem.events import SourceLine, Storage
from pytest_torchmem.measurement import (
    HeldTensors,
    HolderRequest,
    Measurement,
    Source,
    across_layers,
)
from pytest_torchmem.profilers.holders.references import ReferenceSearch
from pytest_torchmem.profilers.holders.storing_line import INDEX, storing_lines
from pytest_torchmem.recording.tracing.frame_locals import read_running_locals
from pytest_torchmem.recording.tracing.frames import is_user_code
from pytest_torchmem.recording.tracing.tracer import running_frames
from pytest_torchmem.recording.tracking.storages import StorageTracker
from pytest_torchmem.simulation.simulator import Simulator
from pytest_torchmem.source_files import is_installed, is_standard_library
from pytest_torchmem.torch_compat.autograd import saved_tensors_behind
from pytest_torchmem.torch_compat.modes import without_torch_function

_Roots: TypeAlias = Iterator[tuple[str, object]]
_MOST_HOLDERS = 20
_NEAR_OBJECTS, _MOST_OBJECTS = 50_000, 3_000_000
_FOUND_ENOUGH = 0.99


@dataclass
class _PathGroup:
    """The tensors from one line whose paths differ only in indices and keys."""

    through_graph: bool
    variables: list[str]
    """Other names of what is on the path, such as that of a default argument."""
    newest: tuple[int, str] = (-1, "")
    sources: list[Source] = field(default_factory=list)


def with_holders(
    measurement: Measurement,
    request: HolderRequest | None,
    analysis: Analysis,
    figures: Step,
    lines_run: Collection[SourceLine],
    **others: object,
) -> Measurement:
    """``others`` are more variables to search from."""
    if request is None or not request.is_needed(measurement):
        return measurement
    kept = [*measurement.sources["retained"], *measurement.sources.get("leak", ())]
    places = {(one.operator, one.filename, one.lineno) for one in kept}
    builder, wanted = analysis.builder(figures), {}
    for address, one in analysis.memories[measurement.device].recorded_allocations().items():
        source = builder.source_of(one.origin, one.size) if one.origin else None
        if source and (source.operator, source.filename, source.lineno) in places:
            wanted[address] = source
    with without_torch_function():
        holders = _HolderSearch(measurement.device, wanted).run({**request.variables(), **others})
    found = [(one, holder) for holder in holders for one in across_layers(holder.sources)]
    found.sort(key=lambda pair: -pair[0].amount)
    storing: dict[str, Callable[[Source], SourceLine | None]] = {}
    held = []
    for source, holder in found:
        path = holder.newest[1]
        if path not in storing and len(storing) < _MOST_HOLDERS:
            storing[path] = storing_lines(path, holder.variables, lines_run)
        if path in storing:
            held.append(HeldTensors(path, source, holder.through_graph, storing[path](source)))
    return replace(measurement, _held=tuple(held))


class _HolderSearch:
    """Looks for allocations by their addresses, first where the user is likeliest to look."""

    def __init__(self, device: str, wanted: dict[int, Source]) -> None:
        self._device, self._wanted = device, wanted
        self._ages = {address: age for age, address in enumerate(wanted)}
        self._references = ReferenceSearch()
        self._nodes: set[object] = set()
        self._holders: dict[tuple[object, ...], _PathGroup] = {}
        self._missing = sum(source.amount for source in wanted.values())
        self._negligible = self._missing * (1 - _FOUND_ENOUGH)

    def run(self, variables: Mapping[str, object]) -> list[_PathGroup]:
        # What is near the test's variables is quick to search, and is nearly always enough.
        for roots, most_objects in (
            (_users_variables(variables), _NEAR_OBJECTS),
            (_globals_of(sys.modules, own=True), _MOST_OBJECTS // 2),
            (_libraries_globals(), _MOST_OBJECTS),
        ):
            if self._missing > self._negligible:
                self._references.start_from(roots)
                self._search(most_objects)
        return list(self._holders.values())

    def _search(self, most_objects: int) -> None:
        with_graphs = []
        for tensor in self._references.tensors(most_objects):
            self._claim(tensor, [tensor], through_graph=False)
            if self._missing <= self._negligible:
                return
            with_graphs += [tensor] * (tensor.grad_fn is not None)
        for tensor in with_graphs:
            self._claim(tensor, saved_tensors_behind(tensor, self._nodes), through_graph=True)

    def _claim(
        self, reached: torch.Tensor, held: Sequence[torch.Tensor], *, through_graph: bool
    ) -> None:
        addresses = [one.address for one in _storages_of(held) if one.device == self._device]
        if not (addresses := [one for one in dict.fromkeys(addresses) if one in self._wanted]):
            return
        path = self._references.path_to(reached)
        pattern = INDEX.sub("[]", path)
        for address in addresses:
            source = self._wanted.pop(address)
            key = pattern, through_graph, source.operator, source.filename, source.lineno
            if key not in self._holders:
                variables = self._references.variables_on(reached)
                self._holders[key] = _PathGroup(through_graph, variables)
            holder = self._holders[key]
            holder.sources.append(source)
            holder.newest = max(holder.newest, (self._ages[address], path))
            self._missing -= source.amount


def _storages_of(tensors: Sequence[torch.Tensor]) -> Iterator[Storage]:
    for tensor in tensors:
        # Any tensor of the process may come here, also one that we could not measure.
        with suppress(RuntimeError, NotImplementedError):
            if simulator := Simulator.running:
                storages = simulator.mode.storages
                if tensor.untyped_storage() in storages.allocated:
                    yield from storages.storages_of([tensor])
            else:
                tracker = StorageTracker(lambda *events: None)
                yield from tracker.storages_of([tensor])
                tracker.close()


def _users_variables(variables: Mapping[str, object]) -> _Roots:
    frames = [frame for frame in running_frames(sys._getframe(1)) if is_user_code(frame)]
    for frame in frames:
        if frame.f_code.co_flags & CO_OPTIMIZED:
            yield from _ordinary(read_running_locals(frame))
    yield from _ordinary(variables)
    for frame in frames:
        yield from _ordinary(frame.f_globals)


def _libraries_globals() -> _Roots:
    # pytest's handlers keep what is logged. Any logger may have them, but this one is known.
    yield "logging.root", logging.root
    yield from _globals_of(sys.modules, own=False)


def _globals_of(modules: Mapping[str, ModuleType], *, own: bool) -> _Roots:
    for name, module in list(modules.items()):
        if issubclass(type(module), ModuleType):
            values = object.__getattribute__(module, "__dict__")
            file = values.get("__file__")
            is_own = type(file) is str and not (is_installed(file) or is_standard_library(file))
            if is_own == own and not name.startswith("pytest_torchmem"):
                yield from ((f"{name}.{key}", value) for key, value in _ordinary(values))


def _ordinary(values: Mapping[str, object]) -> _Roots:
    """Without Python's own names, and those that pytest's assertions leave behind."""
    return (item for item in list(values.items()) if not str(item[0]).startswith(("__", "@")))
