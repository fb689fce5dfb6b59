"""Works out why figures have moved: the one or two sentences with which a failure opens."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.baselines.layer_parents import other_models
from pytest_torchmem.checks.blame import LayerShare, layer_shares
from pytest_torchmem.checks.layer_changes import LayerChange, ancestors_of, layer_changes
from pytest_torchmem.checks.line_causes import likeliest_line, told_by_line
from pytest_torchmem.checks.setup_changes import CHECKPOINTING, SetupChange, setup_changes
from pytest_torchmem.figures import FLOP_PARTS, PER_LAYER, unit_of
from pytest_torchmem.measurement import Measurement, curves_of
from pytest_torchmem.text.tables import place_of
from pytest_torchmem.text.units import FLOPS

MOST_CAUSES = 2
KEPT = ("leak", "retained")
"""The figures whose tensors are still alive when the block ends, and so have holders."""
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
    resizes: bool = False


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


def is_mostly_kept(baseline: Entry, now: Entry, moved: Collection[str]) -> bool:
    """Whether what stays alive after the block is a large part of what has moved."""
    figure = leading_figure(baseline, now, moved)
    if figure is None or figure in KEPT or unit_of(figure) is FLOPS:
        return True
    growth = {f: now.figures.get(f, 0) - baseline.figures.get(f, 0) for f in (figure, *KEPT)}
    return max(growth[one] for one in KEPT) >= _LARGE_PART * growth[figure]


def causes_of(
    baseline: Entry, now: Entry, moved: Collection[str], measurement: Measurement | None = None
) -> Causes:
    """Why the ``moved`` figures differ. With ``now``'s measurement, a line gets its place too."""
    figure = leading_figure(baseline, now, moved)
    knows_setup = baseline.lines is not None and now.lines is not None
    setup = setup_changes(*_setups(baseline, now)) if knows_setup else []
    edits = list(layer_changes(baseline, now))
    degree = _change_of_degree(baseline, now, measurement)
    if figure is None:
        texts = [*filter(None, [degree]), *(one.text for one in setup), *(e.text for e in edits)]
        return Causes(texts[:MOST_CAUSES], texts[MOST_CAUSES:])
    if _was_edited(figure, baseline, now):
        return Causes(
            [f"the baseline's {figure} is less than its lines add up to: was it edited?"], []
        )
    sign = 1 if now.figures.get(figure, 0) >= baseline.figures.get(figure, 0) else -1
    shares = [one for one in layer_shares(figure, baseline, now) if one.change * sign > 0]
    suspects = list(_suspects(setup, edits, shares, sign))
    if degree:
        suspects.append(_Difference(degree, math.inf))
    if names_a_line := not any(one.weight >= _LARGE_PART for one in suspects):
        line = likeliest_line(figure, *(baseline, now)[::sign])
        resizing = [one for one in suspects if one.resizes]
        # A larger vocabulary costs little in its own layer, and much in the loss that follows.
        if resizing and not (line and (line.is_new or (figure in KEPT and not line.before))):
            edit = max(resizing, key=lambda one: one.weight)
            suspects[suspects.index(edit)], names_a_line = edit._replace(weight=_LARGE_PART), False
        guess = _fragmented(baseline, now, moved) or _cast_weights(now, shares)
        guess = guess or ("" if knows_setup else _scaled(baseline, now, moved))
        if text := guess or told_by_line(figure, line, baseline, now, measurement, shares, sign):
            suspects.append(_Difference(text, _LARGE_PART))
    suspects.sort(key=lambda one: -one.weight)
    count = min(MOST_CAUSES, max(1, sum(one.weight >= _LARGE_PART for one in suspects)))
    texts = [one.text for one in suspects]
    return Causes(texts[:count], texts[count:], names_a_line)


def _setups(baseline: Entry, now: Entry) -> Iterator[dict[str, str]]:
    """Without the inputs and modes of a model that is new or gone, which is told as a layer."""
    for entry, other in ((baseline, now), (now, baseline)):
        endings = tuple(f" of {name}" for name in other_models(entry) - other.layers.keys())
        yield {key: value for key, value in entry.setup.items() if not key.endswith(endings)}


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
        yield _Difference(edit.text, weight, edit.resizes)


def _change_inside(layers: Set[str], shares: Sequence[LayerShare]) -> int:
    return sum(
        share.change
        for share in shares
        if share.layer is not None and layers & {share.layer, *ancestors_of(share.layer)}
    )


def _was_edited(figure: str, baseline: Entry, now: Entry) -> bool:
    """No measurement gives an entry whose lines add up to more than their figure."""
    if baseline.runs > 1 or not baseline.lines or baseline.lines != now.lines:
        return False
    whole = sum(amounts.get(figure, 0) for amounts in baseline.lines.values())
    return baseline.figures.get(figure, 0) < whole <= now.figures.get(figure, 0)


def _fragmented(baseline: Entry, now: Entry, moved: Collection[str]) -> str:
    if set(moved) != {"reserved"}:
        return ""
    more = {f: now.figures.get(f, 0) - baseline.figures.get(f, 0) for f in ("reserved", "peak")}
    if more["reserved"] <= 0 or more["peak"] >= _LARGE_PART * more["reserved"]:
        return ""
    return (
        "the allocator reserves more for no more tensors: their order or sizes have changed, "
        "so it reuses fewer blocks"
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
