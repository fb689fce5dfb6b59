"""Works out why figures have moved: the one or two sentences with which a failure opens."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from pytest_torchmem.baselines.entries import BY_LINE, Entry, line_key, state_in
from pytest_torchmem.checks.blame import LayerShare, folded, layer_shares
from pytest_torchmem.checks.grown_lines import grown_sources, line_changes
from pytest_torchmem.checks.layer_changes import LayerChange, ancestors_of, layer_changes
from pytest_torchmem.checks.setup_changes import CHECKPOINTING, SetupChange, setup_changes
from pytest_torchmem.figures import FLOP_PARTS, PER_LAYER, unit_of
from pytest_torchmem.measurement import Measurement, Source, curves_of
from pytest_torchmem.text.layer_names import told_apart
from pytest_torchmem.text.tables import place_of
from pytest_torchmem.text.units import FLOPS

MOST_CAUSES = 2
_WIDTH = 48
_LARGE_PART = 0.25
"""Of a figure's change. What explains less is told only if nothing explains more."""
# A layer that saves its input keeps what its neighbour has made. With how far that is believed.
_AFFECT_NEIGHBOURS = {"class": 0.9, "inplace": 0.9, "removed": 0.3}
# A smaller stride or an unfrozen first layer costs little there, and much further on.
_AFFECT_ALL_THAT_FOLLOWS = ("stride", "frozen", "tied_to", "scale_factor", "patch_size")


class Causes(NamedTuple):
    main: list[str]
    others: list[str]
    """What else differs from the baseline, though it seems to matter less."""
    names_a_line: bool = False
    """Only the code has changed, not its setup or its layers."""


class _Difference(NamedTuple):
    """One difference, and the part of the change that it would explain."""

    text: str
    weight: float


def leading_figure(baseline: Entry, now: Entry, moved: Collection[str]) -> str | None:
    """The one whose layers and lines say most. The peak has all the others in it, and more."""
    changes = {
        figure: abs(now.figures[figure] - baseline.figures.get(figure, 0))
        for figure in PER_LAYER
        if figure in moved and figure in now.figures and figure not in FLOP_PARTS
    }
    flops, peak = changes.pop("flops", None), changes.pop("peak", 0)
    largest = max(changes, key=changes.__getitem__, default=None)
    # A leak adds up over the steps, however small it is in one.
    if largest and changes.get("leak", 0) >= _LARGE_PART * changes[largest] > 0:
        return "leak"
    if largest and changes[largest] >= _LARGE_PART * peak:
        return largest
    if peak or "reserved" in moved:
        return "peak"
    return "flops" if flops is not None or set(FLOP_PARTS) & set(moved) else None


def causes_of(
    baseline: Entry, now: Entry, moved: Collection[str], measurement: Measurement | None = None
) -> Causes:
    """Why the ``moved`` figures differ. With ``now``'s measurement, a line gets its place too."""
    figure = leading_figure(baseline, now, moved)
    knows_setup = baseline.lines is not None and now.lines is not None
    setup = setup_changes(baseline.setup, now.setup) if knows_setup else []
    edits = list(layer_changes(baseline, now))
    degree = _change_of_degree(baseline, now, measurement)
    if figure is None:
        texts = [*filter(None, [degree]), *(one.text for one in setup), *(e.text for e in edits)]
        return Causes(texts[:MOST_CAUSES], texts[MOST_CAUSES:])
    sign = 1 if now.figures.get(figure, 0) >= baseline.figures.get(figure, 0) else -1
    shares = [one for one in layer_shares(figure, baseline, now) if one.change * sign > 0]
    suspects = list(_suspects(setup, edits, shares, sign))
    if degree:
        suspects.append(_Difference(degree, math.inf))
    if names_a_line := not any(one.weight >= _LARGE_PART for one in suspects):
        guess = _cast_weights(now, shares) or (not knows_setup and _scaled(baseline, now, moved))
        if text := guess or _by_line(figure, baseline, now, measurement, shares, sign):
            suspects.append(_Difference(text, _LARGE_PART))
    suspects.sort(key=lambda one: -one.weight)
    count = min(MOST_CAUSES, max(1, sum(one.weight >= _LARGE_PART for one in suspects)))
    texts = [one.text for one in suspects]
    return Causes(texts[:count], texts[count:], names_a_line)


def _change_of_degree(baseline: Entry, now: Entry, measurement: Measurement | None) -> str:
    both = [figure for figure in PER_LAYER if figure in baseline.degrees and figure in now.degrees]
    rises = {figure: now.degrees[figure] - baseline.degrees[figure] for figure in both}
    # Of equals the first, since activations say more than the peak that has them.
    figure = max(filter(rises.get, rises), key=rises.__getitem__, default=None)
    if figure is None:
        return ""
    text = f"{figure} went from n^{baseline.degrees[figure]} to n^{now.degrees[figure]}"
    curve = curves_of(measurement).get(figure) if measurement and rises[figure] > 0 else None
    if not (curve and curve.lines):
        return text
    line = curve.lines[0]
    text += f", by {line.operator}" + (f" in {line.layer}" if line.layer else "")
    return f"{text}, at {place_of(line.filename, line.lineno)}" if line.filename else text


def _suspects(
    setup: Sequence[SetupChange],
    edits: Sequence[LayerChange],
    shares: Sequence[LayerShare],
    sign: int,
) -> Iterator[_Difference]:
    switches = [one for one in edits if "checkpoint" in one.kind.casefold()]
    in_setup = False
    for change in setup:
        text = change.text
        if change.key == CHECKPOINTING and switches:
            text += f", by {switches[0].text.removeprefix('layer changed: ')}"
            edits = [one for one in edits if one not in switches]
        # A kernel or a count mostly follows from what is before it, if there is anything.
        follows = in_setup and change.key.endswith(("kernel", "passes", "steps"))
        is_plausible = change.sign != -sign and not follows
        in_setup |= is_plausible
        yield _Difference(text, 2 if is_plausible else 0)
    whole = sum(share.change for share in shares) or 1
    has_other_edits = any(one.kind != "calls" for one in edits)
    for edit in edits:
        weight = _change_inside(set(edit.layers), shares) / whole
        if edit.kind == "calls":
            weight = 0 if in_setup else weight / 2 if has_other_edits else weight
        elif edit.kind in _AFFECT_NEIGHBOURS and not in_setup:
            around = _change_inside({name.rpartition(".")[0] for name in edit.layers}, shares)
            weight = max(weight, _AFFECT_NEIGHBOURS[edit.kind] * around / whole)
        elif edit.kind in _AFFECT_ALL_THAT_FOLLOWS and not in_setup:
            weight = max(weight, _LARGE_PART)
        yield _Difference(edit.text, weight)


def _change_inside(layers: Set[str], shares: Sequence[LayerShare]) -> int:
    return sum(
        share.change
        for share in shares
        if share.layer is not None and layers & {share.layer, *ancestors_of(share.layer)}
    )


def _cast_weights(now: Entry, shares: Sequence[LayerShare]) -> str:
    """Autocast makes its copies inside the operator that needs them, so no line shows them."""
    if "autocast" not in now.setup:
        return ""
    copies = 0
    for share in shares:
        row = now.layers.get(share.layer) if share.layer is not None else None
        weights = row.amounts.get("weights", 0) if row else 0
        copies += share.change if 0.9 * weights <= 2 * share.change <= weights else 0
    if 2 * copies <= sum(share.change for share in shares) or not copies:
        return ""
    return (
        "autocast's cast copies of the weights now stay alive: its cache keeps them until the "
        "outermost autocast block ends"
    )


def _scaled(baseline: Entry, now: Entry, moved: Collection[str]) -> str:
    """An older baseline has no inputs. But if all of an unchanged model grows alike, they did."""
    if "weights" in moved:
        return ""
    before, after = (_forward_flops(one) for one in (baseline, now))
    ratios = sorted(after.get(name, 0) / amount for name, amount in before.items())
    if not ratios or ratios[0] <= 1.01 or before.keys() != after.keys():
        return ""
    return (
        f"probably the input grew: every layer does {ratios[0]:.2g} times the work or more, with "
        "the same weights (this baseline is too old to have the input's shape)"
    )


def _forward_flops(entry: Entry) -> Mapping[str | None, int]:
    shares = layer_shares("flops_forward", None, entry)
    return {share.layer: share.now for share in shares if share.layer is not None}


def _by_line(
    figure: str,
    baseline: Entry,
    now: Entry,
    measurement: Measurement | None,
    shares: Sequence[LayerShare],
    sign: int,
) -> str:
    """Nothing but the code itself has changed, so this names the line, or else the layer."""
    unit, noun = unit_of(figure), "work" if unit_of(figure) is FLOPS else "tensor"
    changes = line_changes(figure, *((baseline, now)[::sign])) if figure in BY_LINE else []
    if not changes:
        grown = grown_sources(figure, measurement, baseline, now) if measurement else []
        return _by_layer(figure, shares, grown[0].source if grown and sign > 0 else None)
    # New work makes later tensors larger, or moves the peak to them, more often than the reverse.
    most = changes[0].now - changes[0].before
    change = next((one for one in changes if one.is_new and 2 * one.now >= most), changes[0])
    operator, _, text = change.key.partition(": ")
    place = f", in `{text}`" if text else ""
    if measurement and sign > 0:
        sources = [s for s in measurement.sources.get(figure, ()) if line_key(s) == change.key]
        layers = {source.layer for source in sources}
        shares = [share for share in shares if share.layer in layers]
        grown = grown_sources(figure, measurement, baseline, now)
        source = next((one for one, _ in grown if line_key(one) == change.key), None)
        if source and source.filename:
            place = f", at {place_of(source.filename, source.lineno)}"
    elif (top := _largest(shares)) and abs(top.change) != change.now - change.before:
        shares = []  # An entry does not say which layer a line is in.
    top = _largest(shares)
    subject = f"{operator} in {_short_label(top)}" if top and top.layer is not None else operator
    small, large = unit.format_pair(change.before, change.now)
    if sign < 0:
        kind = f"less {noun}" if unit is FLOPS else f"smaller {noun}"
        if not change.before:
            return f"{subject} no longer adds {large} to {figure}{place}"
        return f"{kind}: {subject} shrank from {large} to {small}{place}"
    if change.is_new:
        return f"new {noun}: {subject} adds {large}{place}"
    if not change.before:
        return f"{subject} now adds {large} to {figure}{place}"
    kind = "more work" if unit is FLOPS else "larger tensor"
    return f"{kind}: {subject} grew from {small} to {large}{place}"


def _by_layer(figure: str, shares: Sequence[LayerShare], likeliest: Source | None) -> str:
    if (top := _largest(shares)) is None:
        return ""
    where = "outside any layer" if top.layer is None else f"in {_short_label(top)}"
    verb = "grew" if top.change > 0 else "shrank"
    text = f"{figure} {verb} most {where}: {unit_of(figure).format_change(top.change)}"
    if likeliest and likeliest.filename and not state_in(likeliest):
        place = place_of(likeliest.filename, likeliest.lineno)
        text += f", probably by {likeliest.operator} at {place}"
    return text


def _largest(shares: Sequence[LayerShare]) -> LayerShare | None:
    return max(folded(shares), key=lambda share: abs(share.change), default=None)


def _short_label(share: LayerShare) -> str:
    return told_apart([share.label.removesuffix(" itself")], _WIDTH)[0]
