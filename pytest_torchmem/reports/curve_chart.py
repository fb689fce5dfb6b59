"""Lays out the picture of how a figure grows with n: x in percent of its width, and y in pixels.

Both axes are logarithmic, so the tiny sizes that were measured stay apart, and the degree is the
slope.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.comparison import Finding
from pytest_torchmem.checks.report_details import ReportDetails
from pytest_torchmem.curves import Curve
from pytest_torchmem.figures import FIGURES, FLOP_PARTS, unit_of
from pytest_torchmem.text.units import BYTES

_FAR = 100  # Times the largest size that was measured, as in a failure's message.
_SEGMENTS = 24
_MAX_GAPS = 4
_CHARACTER = 4.5  # Percent of the narrowest plot's width.


class CurvePoint(NamedTuple):
    """An amount at a size, and where it is drawn."""

    n: int
    amount: int
    x: float
    y: float


class CurveChart:
    """All that the template chart.html draws of one curve, with the ``budgets`` on it."""

    top, bottom = 8, 150

    def __init__(self, figure: str, curve: Curve, budgets: Sequence[Budget]) -> None:
        self.figure, self.curve, self.unit = figure, curve, unit_of(figure)
        limits = [(one.at, one.limit) for one in budgets if one.figure == figure and one.at]
        largest = curve.measured[-1][0]
        ends = [n for n, _ in (*curve.measured, *limits)]
        self._first = min(ends)
        self._last = max(ends) if max(ends) > largest else _FAR * largest
        ratio = self._last / self._first
        between = (round(self._first * ratio ** (i / _SEGMENTS)) for i in range(_SEGMENTS))
        line = [(n, curve.at(n)) for n in sorted({*between, *ends, self._last})]
        amounts = [amount for _, amount in (*line, *limits) if amount]
        ticks = _powers_around(amounts or [1], 2 if self.unit is BYTES else 10)
        self._least, self._most = ticks[0], ticks[-1]

        self.ticks = [(self._y(amount), self.unit.format(amount)) for amount in ticks]
        self.measured = [self._point(*pair) for pair in curve.measured]
        self.budgets = [self._point(*pair) for pair in limits]
        points = [self._point(*pair) for pair in line]
        self.path = "M" + "L".join(f"{point.x:g} {point.y:g}" for point in points)
        self.start, self.end = points[0], points[-1]
        self.middle = self.measured[-1] if self._has_room_for(self.measured[-1]) else None

    def _has_room_for(self, point: CurvePoint) -> bool:
        """Whether its size can be written between those of the axis's ends."""
        first, own, last = (_CHARACTER * len(f"{n:,}") for n in (self._first, point.n, self._last))
        return (first + own) / 2 + 2 * _CHARACTER < point.x < 100 - last - own / 2 - _CHARACTER

    def _point(self, n: int, amount: int) -> CurvePoint:
        x = 100 * math.log(n / self._first) / math.log(self._last / self._first)
        return CurvePoint(n, amount, round(x, 2), self._y(amount))

    def _y(self, amount: int) -> float:
        """0 has no logarithm, and is drawn on the axis."""
        height = math.log(max(1, amount / self._least)) / math.log(self._most / self._least)
        return round(self.bottom - (self.bottom - self.top) * height, 1)


def curve_charts(details: ReportDetails, findings: Sequence[Finding]) -> list[CurveChart]:
    """The figures with a finding or a budget lead. Then come the others that grow."""
    curves, budgets = details.curves, details.budgets_at_sizes
    growing = [f for f in FIGURES if f in curves and curves[f].degree and f not in FLOP_PARTS]
    growing.sort(key=lambda figure: figure != "peak")
    judged = [one.figure for one in findings] + [one.figure for one in budgets]
    return [CurveChart(f, curves[f], budgets) for f in dict.fromkeys([*judged, *growing])]


def _powers_around(amounts: Sequence[int], base: int) -> list[int]:
    """Evenly spaced powers of ``base``, from below the least amount to above the most."""
    low = math.floor(math.log(min(amounts), base))
    high = max(low + 1, math.ceil(math.log(max(amounts), base)))
    step = math.ceil((high - low) / _MAX_GAPS)
    return [base**power for power in range(low, high + step, step)]
