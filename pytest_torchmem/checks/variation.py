"""Makes one entry of a test's repeated runs, and says why they differ."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry, FirstCall, entry_of
from pytest_torchmem.checks.comparison import Comparison
from pytest_torchmem.checks.first_calls import amounts_by_line, find_first_call, line_of
from pytest_torchmem.measurement import Measurement, curves_of
from pytest_torchmem.text.tables import short_path

_CACHE = "a cache that the first call fills"
_RANDOM = "shapes drawn at random"
_GROWTH = "state that outlives the test, and grows with each run"
_ONE_RUN_IN = 1000
"""How rarely a later run should fall outside a range."""


class Variation(NamedTuple):
    """How the runs of one measurement differed."""

    cause: str
    place: str
    """The file and line whose amounts differed most, if any is known."""
    seen: dict[str, tuple[int, int]]
    """The least and the most of each figure that differed."""
    limits: dict[str, int]
    """The most that the entry of these runs allows of each."""


class MergedRuns(NamedTuple):
    entry: Entry
    typical: Measurement
    """The run whose figures and layers the entry has."""
    variation: Variation | None


def merge_runs(runs: Sequence[Measurement | None], *, automatic: bool) -> MergedRuns:
    """A run that did not make the measurement is ``None``, and counts as 0 of everything."""
    first, later = runs[0], runs[1:]
    figures = [entry_of(one, automatic=automatic).figures if one else {} for one in runs]
    seen = _differing(figures)
    first_call = find_first_call(first, later) if first and seen else None
    steady = slice(1 if first_call else 0, None)
    made = [one for one in runs[steady] if one]
    typical = max(made or filter(None, runs), key=lambda one: one.peak)
    entry = entry_of(typical, automatic=automatic)
    # Figures that vary may give another degree in each run, and the entry must allow them all.
    curves = [curves_of(one) for one in made or [typical]]
    degrees = {f: max(one[f].degree for one in curves if f in one) for f in entry.degrees}
    entry = entry._replace(degrees=degrees)
    if not seen:
        return MergedRuns(entry, typical, None)

    left = _differing(figures[steady])
    cause = _cause_of(left)
    ranges = {
        figure: _range_for(amounts, exact=cause == _CACHE) for figure, amounts in left.items()
    }
    entry = entry if made else emptied(entry)
    entry = entry._replace(runs=len(runs), ranges=ranges, first_call=first_call)
    extra = first_call.extra if first_call else {}
    variation = Variation(
        f"{_CACHE}, and {cause}" if first_call and left and cause != _CACHE else cause,
        _place_of(runs, seen, first_call),
        {figure: (min(amounts), max(amounts)) for figure, amounts in seen.items()},
        {figure: entry.range_of(figure)[1] + extra.get(figure, 0) for figure in seen},
    )
    return MergedRuns(entry, typical, variation)


def emptied(entry: Entry) -> Entry:
    """The entry of a run that did nothing."""
    return entry._replace(figures=dict.fromkeys(entry.figures, 0), layers={})


def runs_to_record(compared: Comparison) -> int:
    """How many an update needs. With one, a cache that the test fills would count as its own."""
    return max(compared.baseline.runs if compared.baseline else 1, 1 + compared.made_first_call)


def tells_more(merged: Entry, baseline: Entry | None, runs: int) -> bool:
    """Whether repeated runs are worth saving, though each is within what its baseline allows."""
    if baseline is None:
        return merged.runs > 1
    found_more = not merged.ranges.keys() <= baseline.ranges.keys()
    found_more |= bool(merged.first_call and not baseline.first_call)
    return found_more or (runs > baseline.runs and merged.ranges != baseline.ranges)


def with_known_variation(
    entry: Entry, baseline: Entry | None, moved: Collection[str], runs: int
) -> Entry:
    """An update must not forget what it had too few runs, or the wrong order, to see."""
    if baseline is None or baseline.runs == 1:
        return entry
    ranges = dict(entry.ranges)
    for figure, (low, high) in baseline.ranges.items() if runs <= baseline.runs else ():
        if figure not in moved:
            old, new = (low, high), ranges.get(figure, (low, high))
            ranges[figure] = min(old[0], new[0]), max(old[1], new[1])
        elif figure not in ranges and (now := entry.figures.get(figure)):
            # The same range in proportion, with what we see now in its middle.
            ranges[figure] = 2 * low * now // (low + high), -(-2 * high * now // (low + high))
    first_call = entry.first_call or baseline.first_call
    runs = max(runs, baseline.runs) if ranges or first_call else 1
    return entry._replace(runs=runs, ranges=ranges, first_call=first_call)


def _differing(figures: Sequence[Mapping[str, int]]) -> dict[str, list[int]]:
    names = dict.fromkeys(name for one in figures for name in one)
    amounts = {name: [one.get(name, 0) for one in figures] for name in names}
    return {name: values for name, values in amounts.items() if len(set(values)) > 1}


def _cause_of(differing: Mapping[str, Sequence[int]]) -> str:
    series = differing.values()
    if any(len(amounts) == 2 for amounts in series):
        return f"{_RANDOM}, or {_CACHE}. More runs would tell"
    if all(len(set(later)) == 1 and first > later[0] for first, *later in series):
        return _CACHE
    steps = [{after - before for before, after in pairwise(amounts)} for amounts in series]
    return _GROWTH if all(len(one) == 1 and min(one) > 0 for one in steps) else _RANDOM


def _range_for(amounts: Sequence[int], *, exact: bool) -> tuple[int, int]:
    """Of n random runs, the next exceeds the highest once in n + 1 times, so this adds a margin."""
    low, high, count = min(amounts), max(amounts), len(amounts)
    if exact:
        return low, high
    # A uniform draw passes the highest by k spreads with the chance 1 / (n + 1) / (1 + k)^(n - 1).
    spreads = (_ONE_RUN_IN / (count + 1)) ** (1 / (count - 1)) - 1
    # At least one spread, for longer tails. Beyond that, not so much as to hide real growth.
    margin = max(high - low, min(math.ceil(spreads * (high - low)), high // 2))
    # Only a figure that has been 0 or absent may be so again.
    return max(low - margin, min(low, 1)), high + margin


def _place_of(
    runs: Sequence[Measurement | None], figures: Collection[str], first_call: FirstCall | None
) -> str:
    for figure in [first_call.figure] if first_call else ["peak", *figures]:
        amounts = [amounts_by_line(one, figure) if one else {} for one in runs]
        places = {
            line_of(source): f"{short_path(source.filename)}:{source.lineno}"
            for one in filter(None, runs)
            for source in one.sources.get(figure, ())
            if source.filename and (not first_call or line_of(source) in first_call.lines)
        }
        spreads = {}
        for line in places:
            each = [one.get(line, 0) for one in amounts]
            spreads[line] = max(each) - min(each)
        if any(spreads.values()):
            return places[max(spreads, key=spreads.__getitem__)]
    return ""
