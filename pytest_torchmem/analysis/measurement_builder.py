"""Builds the `Measurement` of a step: adds each figure up by layer and by source line."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from pytest_torchmem import notes
from pytest_torchmem.analysis.advice.advisor import AdviceInput, Advisor
from pytest_torchmem.analysis.attribution import Attribution, Cause
from pytest_torchmem.analysis.layer_tree import LayerTree
from pytest_torchmem.analysis.origins import Origin
from pytest_torchmem.analysis.steps import Step
from pytest_torchmem.events import LayerSetting, SourceLine
from pytest_torchmem.figures import FIGURES, PER_LAYER, Layer, parts_of
from pytest_torchmem.measurement import Measurement, Source
from pytest_torchmem.notes import Note
from pytest_torchmem.text.units import BYTES

_Place: TypeAlias = tuple[str, str | None, str | None, int | None]
"""The operator, layer, filename and line number of a `Source`."""


@dataclass(frozen=True)
class MeasurementBuilder:
    """Gives names to the layers and lines that a `Step` knows only by number."""

    step: Step
    tree: LayerTree
    call_sites: Mapping[int, SourceLine | None]
    """For each layer, the line that first called it."""
    cpu_depends_on: Mapping[str, str]
    setup: Mapping[str, str]

    def build(self, name: str, uncounted: tuple[str, ...], found: tuple[Note, ...]) -> Measurement:
        devices = {}
        untracked = max(device.untracked for device in self.step.devices.values())
        if untracked > max(self.step.peak, notes.WORTH_A_NOTE):
            found = (*found, notes.UNTRACKED_TENSORS.format(size=BYTES.format(untracked)))
        for device, (attributed, totals, timeline, _) in self.step.devices.items():
            figures: dict[str, Any] = dict.fromkeys(FIGURES) | totals
            figures |= {figure: parts.total for figure, parts in attributed.items()}
            figures |= self.step.process_growth._asdict() if self.step.process_growth else {}
            figures["total"] = sum(figures[part] or 0 for part in parts_of("total"))
            sources = {figure: self._sources(parts) for figure, parts in attributed.items()}
            found = tuple(_with_layers(note, sources.get("flops", ())) for note in found)
            devices[device] = Measurement(
                name=name,
                device=device,
                **figures,
                headroom=None,
                layers=self._layers(attributed),
                sources=sources,
                devices={},
                uncounted=uncounted,
                notes=(*found, *_workspace_notes(device, figures["workspace"], figures["peak"])),
                _timeline=timeline,
                _depends_on=self.cpu_depends_on if device == "cpu" else {},
                _setup=self.setup,
                _advisor=self._advisor(device, found),
            )
        return replace(devices[self.step.main_device], devices=devices)

    def source_of(self, origin: Origin, size: int) -> Source:
        """For one allocation."""
        return Source(size, 1, *self._place_of(Cause(origin)), _caller=origin.caller)

    def _advisor(self, device: str, found: tuple[Note, ...]) -> Advisor:
        step = self.step
        if device not in step.recorded or not step.devices[device].attributed["peak"].total:
            return Advisor(())
        return Advisor(
            AdviceInput(step.recorded[device], device, self.tree.names, self.tree.layers, found)
        )

    def _layers(self, attributed: Mapping[str, Attribution]) -> dict[str, Layer]:
        amounts: dict[str, dict[int, int]] = {figure: defaultdict(int) for figure in attributed}
        for figure, parts in attributed.items():
            for cause, amount in parts.amounts.items():
                for layer in self.tree.charged(cause):
                    amounts[figure][layer] += amount
        tied = _tied_weights(attributed["weights"], self.tree.names)
        layers = {}
        for layer, name in self.tree.names.items():
            own: dict[str, Any] = {
                f: amounts[f][layer] if f in amounts else None for f in PER_LAYER
            }
            seen, calls = self.tree.layers[layer], self.step.calls.get(layer, 0)
            settings = {**seen.settings, **tied.get(layer, {})}
            layers[name] = Layer(**own, class_name=seen.class_name, settings=settings, calls=calls)
        return layers

    def _sources(self, attribution: Attribution) -> tuple[Source, ...]:
        amounts: Counter[_Place] = Counter()
        counts: Counter[_Place] = Counter()
        callers: dict[_Place, SourceLine | None] = {}
        for cause, amount in attribution.amounts.items():
            place = self._place_of(cause)
            amounts[place] += amount
            counts[place] += attribution.counts[cause]
            callers.setdefault(place, cause.origin.caller if cause.origin else None)
        return tuple(
            Source(amount, counts[place], *place, _caller=callers[place])
            for place, amount in amounts.most_common()
            if amount > 0
        )

    def _place_of(self, cause: Cause) -> _Place:
        layer = self.tree.innermost(cause)
        if cause.origin is not None:
            operator, line = cause.origin.operator or "(no operator)", cause.origin.line
        else:
            # It is older than the block, so the best line to show is the one that calls its layer.
            operator = f"({cause.owners[0].role.value})" if cause.owners else "(tracked)"
            line = None if layer is None else self.call_sites.get(layer)
        filename, lineno = line or (None, None)
        return operator, None if layer is None else self.tree.names[layer], filename, lineno


def _workspace_notes(device: str, workspace: int, peak: int) -> list[Note]:
    # On a GPU, cuBLAS alone takes more than a small step does.
    if device != "cpu" or workspace <= max(peak, notes.WORTH_A_NOTE):
        return []
    workspace_size, peak_size = BYTES.format(workspace), BYTES.format(peak)
    return [notes.LARGE_WORKSPACE.format(workspace=workspace_size, peak=peak_size)]


def _with_layers(note: Note, work: Sequence[Source]) -> Note:
    """The virtual GPU knows that cuDNN ran a convolution, but not for which layer."""
    if note != notes.CUDNN_WORKSPACE.format(operation="convolution"):
        return note
    layers = list({one.layer: None for one in work if one.layer and "conv" in one.operator})
    if not layers:
        return note
    where = ", ".join(map(repr, layers[:3]))
    if len(layers) > 3:
        where += f" and {len(layers) - 3} more"
    return notes.CUDNN_WORKSPACE.format(operation=f"convolution (in {where})")


def _tied_weights(
    weights: Attribution, names: Mapping[int, str]
) -> dict[int, dict[str, LayerSetting]]:
    """When tied weights are untied no layer grows, so only this setting can show the cause."""
    order = {layer: index for index, layer in enumerate(names)}
    tied: dict[int, dict[str, LayerSetting]] = {}
    for cause in weights.amounts:
        sharing = sorted(filter(order.__contains__, cause.owning_layers), key=order.__getitem__)
        for layer in sharing[1:]:
            tied.setdefault(layer, {"tied_to": names[sharing[0]]})
    return tied
