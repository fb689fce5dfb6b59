"""Estimates the growth of amounts that follow no polynomial, from the slope of their logarithms."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

from pytest_torchmem.analysis.scaling.polynomials import HIGHEST_DEGREE, Terms, rounded, times

Points: TypeAlias = Sequence[tuple[int, int]]
"""Sizes with their amounts, which are above 0. A size may come several times."""

# A slope of 1.5 is more often n log n, or a linear amount that starts late, than a quadratic one.
_ROUNDS_UP_FROM = 0.6
# A count of the elements that meet some condition is far more often linear than constant.
_COUNT_GROWS_FROM = 0.25
_STANDARD_ERRORS = 2


def log_slope(points: Points) -> tuple[float, float]:
    """The slope of log amount over log n, and its standard error. Small sizes weigh less."""
    if len({n for n, _ in points}) < 2:
        return 0.0, 0.0
    logs = [(n, math.log(n), math.log(amount)) for n, amount in points]
    weight = sum(n for n, _, _ in logs)
    x0, y0 = sum(n * x for n, x, _ in logs) / weight, sum(n * y for n, _, y in logs) / weight
    spread = sum(n * (x - x0) ** 2 for n, x, _ in logs)
    slope = sum(n * (x - x0) * (y - y0) for n, x, y in logs) / spread
    misses = sum(n * (y - y0 - slope * (x - x0)) ** 2 for n, x, y in logs)
    return slope, math.sqrt(misses / max(len(points) - 2, 1) / spread)


def degree_for(slope: float) -> int:
    return min(max(math.floor(slope + 1 - _ROUNDS_UP_FROM), 0), HIGHEST_DEGREE)


def noisy_estimate(points: Points, *, are_counts: bool) -> Terms:
    """``a * n**degree`` through their mean, with no higher degree than chance leaves certain.

    Amounts that ``are_counts`` of elements have a known least noise, which few points may hide.
    """
    if not points:
        return ()
    slope, error = log_slope(points)
    if are_counts and len(points) == len(dict(points)) > 1:
        unit, (smallest, largest) = math.gcd(*dict(points).values()), (points[0][0], points[-1][0])
        least_noise = math.sqrt(unit / points[0][1] / 2) / math.log(largest / smallest)
        error = max(error, least_noise)
    certain = math.ceil(slope - max(_ROUNDS_UP_FROM, 0.4 + _STANDARD_ERRORS * error))
    degree = min(max(certain, int(are_counts and slope > _COUNT_GROWS_FROM)), HIGHEST_DEGREE)
    factor = Fraction(sum(amount for _, amount in points), sum(n**degree for n, _ in points))
    return rounded(times((factor,), 1, degree))
