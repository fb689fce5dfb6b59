"""Names the line, or else the layer, behind a change that no setting explains."""

from collections.abc import Sequence

from pytest_torchmem.baselines.entries import BY_LINE, Entry, line_key, state_in
from pytest_torchmem.checks.blame import LayerShare, folded
from pytest_torchmem.checks.grown_lines import GrownLine, grown_sources, line_changes
from pytest_torchmem.figures import unit_of
from pytest_torchmem.measurement import Measurement, Source
from pytest_torchmem.text.layer_names import repeated, told_apart
from pytest_torchmem.text.tables import place_of
from pytest_torchmem.text.units import FLOPS

_WIDTH = 48


def likeliest_line(figure: str, smaller: Entry, larger: Entry) -> GrownLine | None:
    if figure not in BY_LINE or not (changes := line_changes(figure, smaller, larger)):
        return None
    # New work makes later tensors larger, or moves the peak to them, more often than the reverse.
    most = changes[0].now - changes[0].before
    return next((one for one in changes if one.is_new and 2 * one.now >= most), changes[0])


def told_by_line(
    figure: str,
    change: GrownLine | None,
    baseline: Entry,
    now: Entry,
    measurement: Measurement | None,
    shares: Sequence[LayerShare],
    sign: int,
) -> str:
    """Nothing but the code itself has changed, so this names the line, or else the layer."""
    unit, noun = unit_of(figure), "work" if unit_of(figure) is FLOPS else "tensor"
    if change is None:
        grown = grown_sources(figure, measurement, baseline, now) if measurement else []
        every = measurement.sources.get(figure, ()) if measurement and sign > 0 else ()
        there = _lines_in_largest(shares, every)
        likeliest = next((one for one, _ in grown if line_key(one) in there), None)
        return _by_layer(figure, shares, likeliest)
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


def _lines_in_largest(shares: Sequence[LayerShare], sources: Sequence[Source]) -> set[str]:
    groups = repeated(shares, lambda share: share.label, lambda share: abs(share.change))
    largest = max(groups, key=lambda group: sum(one.change for one in group), default=[])
    layers = {share.layer for share in largest}
    return {line_key(source) for source in sources if source.layer in layers}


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
