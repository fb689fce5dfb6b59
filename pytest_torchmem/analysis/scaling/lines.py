"""Finds the source lines that make a figure grow."""

import linecache
from collections import defaultdict
from collections.abc import Sequence

from pytest_torchmem.analysis.scaling.polynomials import degree_of
from pytest_torchmem.analysis.scaling.replay import FittedPart
from pytest_torchmem.curves import GrowingLine

_LINES_KEPT = 10


def growing_lines(fitted: Sequence[FittedPart]) -> tuple[GrowingLine, ...]:
    """Each operator and line once, so that repeated layers do not crowd out the others."""
    groups = defaultdict(list)
    for one in fitted:
        if degree_of(one.fit.terms):
            groups[one.part.slot.site.operator, one.part.line].append(one)
    ranked = []
    for (operator, line), members in groups.items():
        degree = max(degree_of(one.fit.terms) for one in members)
        alive = _fullest([one for one in members if degree_of(one.fit.terms) == degree])
        rate = sum(one.fit.terms[-1] for one in alive)
        amount = sum(one.part.amount for one in alive)
        layer = max(alive, key=lambda one: one.fit.terms[-1]).part.slot.layer
        filename, lineno = line or (None, None)
        text = linecache.getline(*line).strip() if line else ""
        ranked.append((rate, GrowingLine(degree, amount, operator, layer, filename, lineno, text)))
    ranked.sort(key=lambda one: (-one[1].degree, -one[0]))
    return tuple(line for _, line in ranked[:_LINES_KEPT])


def _fullest(fitted: Sequence[FittedPart]) -> list[FittedPart]:
    """Those that are alive when they add up to the most."""
    changes: dict[int, int] = defaultdict(int)
    for part, _ in fitted:
        changes[part.slot.start] += part.amount
        changes[part.slot.end] -= part.amount
    total, totals = 0, {}
    for moment in sorted(changes):
        totals[moment] = total = total + changes[moment]
    moment = max(totals, key=totals.__getitem__)
    return [one for one in fitted if one.part.slot.start <= moment < one.part.slot.end]
