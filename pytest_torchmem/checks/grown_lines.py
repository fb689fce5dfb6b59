"""Which source lines are new in a figure, or add more to it than they did in the baseline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_torchmem.baselines.entries import BY_LINE, Entry, is_negligible, line_key, state_in
from pytest_torchmem.checks.blame import edits_between, layer_shares, sources_behind
from pytest_torchmem.events import STATE_ROLES
from pytest_torchmem.measurement import Measurement, Source, across_layers


class GrownLine(NamedTuple):
    """A line of an entry that adds more than it did."""

    key: str
    before: int
    now: int
    is_new: bool
    """The baseline has it in no figure."""


class GrownSource(NamedTuple):
    source: Source
    before: int | None
    """``None`` if the baseline does not tell."""


def line_changes(figure: str, baseline: Entry, now: Entry) -> list[GrownLine]:
    """Most grown first. Empty if either entry has no lines."""
    if baseline.lines is None or now.lines is None:
        return []
    amounts = {key: one[figure] for key, one in now.lines.items() if figure in one}
    return _changes(figure, baseline, now, amounts)


def _changes(figure: str, baseline: Entry, now: Entry, amounts: dict[str, int]) -> list[GrownLine]:
    old, new = baseline.lines or {}, now.lines or {}
    # A line whose text was edited has another key, but the same operator.
    gone: dict[str, list[int]] = defaultdict(list)
    for key, one in old.items():
        if key not in new and key not in amounts and figure in one:
            gone[operator_in(key)].append(one[figure])
    changes, unknown = [], []
    for key, amount in amounts.items():
        if key in old:
            changes.append(GrownLine(key, old[key].get(figure, 0), amount, False))
        elif amount in gone[operator_in(key)]:
            gone[operator_in(key)].remove(amount)
        else:
            unknown.append((amount, key))
    for amount, key in sorted(unknown, reverse=True):
        candidates = gone[operator_in(key)]
        before = candidates.pop(candidates.index(max(candidates))) if candidates else 0
        changes.append(GrownLine(key, before, amount, not before))
    grown = [one for one in changes if one.now > one.before]
    # The baseline may have had those too, and left them out.
    whole = baseline.figures.get(figure, 0)
    certain = [one for one in grown if one.before or not is_negligible(one.now, whole)]
    return sorted(certain or grown, key=lambda one: (one.before - one.now, one.key))


def operator_in(key: str) -> str:
    return key.partition(": ")[0]


def grown_sources(
    figure: str, measurement: Measurement, baseline: Entry, now: Entry
) -> list[GrownSource]:
    """Merged across layers, likeliest cause first."""
    sources = measurement.sources.get(figure, ())
    grown = [share for share in layer_shares(figure, baseline, now) if share.change > 0]
    if baseline.lines is None or figure not in BY_LINE:
        changed = list(_without_steady_state(figure, measurement, baseline, now))
        behind = sources_behind(changed, grown, edits_between(baseline, now).changed)
        return [GrownSource(source, None) for source in behind]
    growth = {share.layer: share.change for share in grown}
    by_key: dict[str, list[Source]] = defaultdict(list)
    for source in sorted(sources, key=lambda one: -min(one.amount, growth.get(one.layer, 0))):
        if not state_in(source):
            by_key[line_key(source)].append(source)
    merged = {key: _sum_of(alike) for key, alike in by_key.items()}
    changes = _changes(figure, baseline, now, {key: one.amount for key, one in merged.items()})
    # A peak that has moved may now have gradients or optimizer state that were always made.
    unsteady = set(map(line_key, _without_steady_state(figure, measurement, baseline, now)))
    found = [GrownSource(merged[one.key], one.before) for one in changes if one.key in unsteady]
    found += _grown_state(sources, baseline, now)
    # Such as the four bytes of a scalar that happens to be alive at a peak that has moved.
    whole = now.figures.get(figure, 0) - baseline.figures.get(figure, 0)
    found = [one for one in found if not is_negligible(one.source.amount, whole)]
    return sorted(found, key=lambda one: (one.before or 0) - one.source.amount)


def _sum_of(alike: Sequence[Source]) -> Source:
    amount, count = sum(one.amount for one in alike), sum(one.count for one in alike)
    return replace(alike[0], amount=amount, count=count)


def _grown_state(sources: Sequence[Source], baseline: Entry, now: Entry) -> Iterator[GrownSource]:
    """Weights and the like have no line of their own, so their layers say how they have grown."""
    for role in {role for source in sources if (role := state_in(source))}:
        growth = {share.layer: share.change for share in layer_shares(role, baseline, now)}
        own = [one for one in sources if state_in(one) == role and growth.get(one.layer, 0) > 0]
        more = across_layers(replace(s, amount=min(s.amount, growth[s.layer])) for s in own)
        added = {(one.filename, one.lineno): one.amount for one in more}
        for source in across_layers(own):
            yield GrownSource(source, source.amount - added[source.filename, source.lineno])


def _without_steady_state(
    figure: str, measurement: Measurement, baseline: Entry, now: Entry
) -> Iterator[Source]:
    """Leaves out the weights, gradients and so on of the layers in which those have not grown."""
    steady: set[Source] = set()
    for role in (role.value for role in STATE_ROLES):
        grown = {share.layer for share in layer_shares(role, baseline, now) if share.change > 0}
        steady.update(one for one in measurement.sources.get(role, ()) if one.layer not in grown)
    return (source for source in measurement.sources.get(figure, ()) if source not in steady)
