"""Work that only the first call in a process does, such as filling a cache.

It falls to whichever test runs first. So it is known by its source lines, and any test that runs
those lines is allowed the extra that was recorded for them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from pytest_torchmem.baselines.entries import Entry, FirstCall
from pytest_torchmem.figures import IN_BASELINES
from pytest_torchmem.measurement import Measurement, Source, figures_of

# What a cache keeps may be alive at another test's peak, even if it was not at this one's.
_INCLUDE_RETAINED = ("peak", "activations")


def find_first_call(first: Measurement, later: Sequence[Measurement | None]) -> FirstCall | None:
    """What the first run of a test did on lines that add nothing to its ``later`` runs."""
    figures = [figures_of(one, IN_BASELINES) if one else {} for one in later]
    extra = {
        figure: more
        for figure, amount in figures_of(first, IN_BASELINES).items()
        if (more := amount - min(one.get(figure, 0) for one in figures)) > 0
    }
    # With random shapes the peak moves from line to line, so only steady runs can show more.
    is_steady = len(later) > 1 and all(one == figures[0] for one in figures)
    for figure in ("retained", "flops", "peak") if is_steady else ("retained",):
        common = {line for one in later if one for line in amounts_by_line(one, figure)}
        own = {line: n for line, n in amounts_by_line(first, figure).items() if line not in common}
        if own and figure in extra:
            return FirstCall(figure, own, extra)
    return None


def allowance(known: Iterable[FirstCall], run: Measurement, baseline: Entry) -> Counter[str]:
    """By figure, how much of this run is the ``known`` first calls that it made."""
    lines = {figure: amounts_by_line(run, figure) for figure in run.sources}
    alike: dict[frozenset[str], list[FirstCall]] = defaultdict(list)
    for call in known:
        if _was_made(call, lines.get(call.figure, {}), run, baseline):
            alike[frozenset(call.lines)].append(call)
    allowed: Counter[str] = Counter()
    for places, calls in alike.items():
        # A cache may have been recorded with several keys, or once by each of xdist's workers.
        calls.sort(key=lambda one: (sum(one.lines.values()), one != baseline.first_call))
        amount = sum(lines[calls[0].figure][place] for place in places)
        call = next((one for one in calls if sum(one.lines.values()) >= amount), calls[-1])
        extra = Counter(call.extra)
        if call != baseline.first_call:
            extra |= Counter(dict.fromkeys(_INCLUDE_RETAINED, extra["retained"]))
        allowed += extra
    return allowed


def _was_made(call: FirstCall, lines: Mapping[str, int], run: Measurement, baseline: Entry) -> bool:
    growth = (getattr(run, call.figure) or 0) - baseline.range_of(call.figure)[0]
    if call.figure != "retained":
        return growth > 0 and all(lines.get(place) == n for place, n in call.lines.items())
    # A test that has always kept memory on these lines has not grown by it, and gets nothing.
    kept = sum(lines.get(place, 0) for place in call.lines)
    return kept > 0 and 2 * growth >= kept


def amounts_by_line(measurement: Measurement, figure: str) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for source in measurement.sources.get(figure, ()):
        amounts[line_of(source)] += source.amount
    return amounts


def line_of(source: Source) -> str:
    """Without a folder or a line number, so that it is the same elsewhere and after other edits."""
    return f"{source.operator} in {PurePath(source.filename or '').name}: {source.text}"
