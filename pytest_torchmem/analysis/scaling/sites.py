"""A figure as a function of n, where the sizes run different operators, as with a loop over n.

No allocation can then be followed from size to size, but a line can. The most that one line ever
holds is at most the figure, and the sum of those is at least the figure, so the highest degree
among them is the figure's.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from pytest_torchmem.analysis.scaling.noise import Points, log_slope, noisy_estimate
from pytest_torchmem.analysis.scaling.polynomials import (
    Terms,
    degree_of,
    rounded,
    sum_of,
    times,
    upper_envelope,
)
from pytest_torchmem.analysis.scaling.replay import FittedFigure, FittedPart
from pytest_torchmem.analysis.scaling.samples import FigureSample, Part, Site
from pytest_torchmem.analysis.scaling.series import (
    Certainty,
    Fit,
    Series,
    estimate,
    shape_fit,
)


class _Fullest(NamedTuple):
    """The most that a site holds, and what every site holds when it first and last does."""

    amount: int
    first: dict[Site, int]
    last: dict[Site, int]


_ABSENT = _Fullest(0, {}, {})


def fit_by_site(samples: Sequence[FigureSample], *, follows_data: bool) -> FittedFigure:
    """The moments that it tries are those at which some site is at its fullest."""
    sizes = tuple(one.n for one in samples)
    fullest = [_fullest_by_site(one.parts) for one in samples]
    calls = list(zip(sizes, fullest, strict=True))
    calls += [(one.n, _fullest_by_site(parts)) for one in samples for parts in one.other_calls]
    calls.sort(key=lambda call: call[0])
    most, noisy = {}, set()
    for site in fullest[-1]:
        points = [(n, call.get(site, _ABSENT).amount) for n, call in calls]
        terms = _steady_terms(points, follows_data=follows_data)
        if terms is None:
            noisy.add(site)
            terms = noisy_estimate([one for one in points if one[1]], are_counts=follows_data)
        most[site] = terms

    def total_at(moments: Sequence[dict[Site, int]]) -> Terms:
        seen = [index for index, moment in enumerate(moments) if moment]
        parts = []
        for site, amount in moments[-1].items():
            amounts = tuple(moments[index].get(site, 0) for index in seen)
            terms = None if site in noisy else _terms_for(tuple(sizes[i] for i in seen), amounts)
            # The moment may be at another place for another size, which looks like growth.
            if terms is None or len(terms) > len(most[site]):
                terms = rounded(times(most[site], Fraction(amount, fullest[-1][site].amount)))
            parts.append(terms)
        return sum_of(parts)

    moments = {}
    for site in most:
        found = [one.get(site, _ABSENT) for one in fullest]
        for same in ([one.first for one in found], [one.last for one in found]):
            moments[tuple(map(id, same))] = same
    largest: dict[Site, Part] = {}
    for part in sorted(samples[-1].parts, key=lambda part: -part.amount):
        largest.setdefault(part.slot.site, part._replace(amount=fullest[-1][part.slot.site].amount))
    parts = [FittedPart(largest[site], Fit(most[site], Certainty.IRREGULAR)) for site in most]
    return FittedFigure(upper_envelope(map(total_at, moments.values())), parts)


def _steady_terms(points: Points, *, follows_data: bool) -> Terms | None:
    """``None`` if chance may have had a part in these amounts."""
    by_size = dict(points)
    if len(set(points)) > len(by_size):
        return None
    sizes, amounts = tuple(by_size), tuple(by_size.values())
    if not follows_data:
        return _terms_for(sizes, amounts)
    # A few random counts may lie on a parabola, but then their slope is that of a line.
    fit = shape_fit(sizes, amounts)
    slope, _ = log_slope([one for one in points if one[1]])
    return fit.terms if fit and degree_of(fit.terms) <= max(round(slope), 1) else None


def _terms_for(sizes: Series, amounts: Series) -> Terms:
    fit = None if len(sizes) < 2 or 0 in amounts else shape_fit(sizes, amounts)
    return fit.terms if fit else estimate(sizes, amounts)


def _fullest_by_site(parts: Sequence[Part]) -> dict[Site, _Fullest]:
    changes: dict[int, Counter[Site]] = defaultdict(Counter)
    for slot, amount, *_ in parts:
        changes[slot.start][slot.site] += amount
        changes[slot.end][slot.site] -= amount
    fullest: dict[Site, _Fullest] = {}
    alive: dict[Site, int] = {}
    for moment in sorted(changes):
        alive = dict(alive)
        for site, change in changes[moment].items():
            alive[site] = alive.get(site, 0) + change
            if not alive[site]:
                del alive[site]
        for site in changes[moment].keys() & alive.keys():
            known = fullest.get(site, _ABSENT)
            if alive[site] > known.amount:
                fullest[site] = _Fullest(alive[site], alive, alive)
            elif alive[site] == known.amount:
                fullest[site] = known._replace(last=alive)
    # In the program's order, and not in that of a set.
    return {part.slot.site: fullest[part.slot.site] for part in parts}


def first_difference(samples: Sequence[FigureSample]) -> Part | None:
    """A part from a site that the largest size runs more or less often than another size does."""
    counts = [Counter[Site]() for _ in samples]
    for count, sample in zip(counts, samples, strict=True):
        for part in sample.parts:
            count[part.slot.site] += part.slot.operators
    parts = (part for sample in reversed(samples) for part in sample.parts)
    return next((part for part in parts if len({c[part.slot.site] for c in counts}) > 1), None)
