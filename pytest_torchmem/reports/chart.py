"""Lays out the picture of a timeline: x in percent of its width, and y in pixels.

Only the width follows the window, so that labels have one size at any width.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple, TypeVar

from pytest_torchmem.measurement import BANDS, TimelinePoint
from pytest_torchmem.text.units import BYTES

_MAX_TICKS = 5
_LINE_HEIGHT = 16
_MARGIN = 0.02  # Of the traffic, for the states before and after the step to be seen.
_TOP_PADDING = 1.06
_FARTHEST_LIMIT = 2  # Times the peak. Drawing a limit beyond it would flatten the step.
_Value = TypeVar("_Value")


class Area(NamedTuple):
    """The shape of one band of memory."""

    band: str
    path: str
    """From the axis up to the band's top, so that lower bands are painted over it."""
    at_peak: int


class PhaseSpan(NamedTuple):
    phase: str
    x: float
    width: float


class Level(NamedTuple):
    """A horizontal line: the peak, its budget or its baseline."""

    name: str
    amount: int
    y: float | None
    """``None`` if it is above the chart."""
    label_y: float
    label: str


class Chart:
    """All that the template chart.html draws of a step.

    ``budget`` and ``baseline`` are the peak's. The budget's line is labelled ``budget_name``.
    """

    left, right, top, bottom = 0, 100, 8, 240

    def __init__(
        self,
        timeline: Sequence[TimelinePoint],
        budget: int | None,
        baseline: int | None,
        budget_name: str = "budget",
    ) -> None:
        totals = [sum(point.amounts) for point in timeline]
        peak = max(totals)
        named = {"budget": budget, "peak": peak, "baseline": baseline}
        amounts = {name: amount for name, amount in named.items() if amount is not None}
        self._ceiling = _TOP_PADDING * max(
            n for n in amounts.values() if n <= _FARTHEST_LIMIT * peak
        )
        self._timeline, self._edges = timeline, self._column_edges(timeline)
        fullest = totals.index(peak)
        self.peak_x = round((self._edges[fullest] + self._edges[fullest + 1]) / 2, 2)
        self.peak_y = self._y(peak)
        self.areas = [
            Area(BANDS[band], self._outline(band), timeline[fullest].amounts[band])
            for band in reversed(range(len(BANDS)))
            if any(point.amounts[band] for point in timeline)
        ]
        self.spans = [
            PhaseSpan(phase, start, round(end - start, 2))
            for phase, start, end in self._runs(point.phase for point in timeline)
        ]
        step = next(1 << power for power in count() if (1 << power) * _MAX_TICKS >= self._ceiling)
        self.ticks = [(self._y(n), BYTES.format(n)) for n in range(0, int(self._ceiling) + 1, step)]
        self.levels = list(self._levels(amounts, budget_name))

    def _column_edges(self, timeline: Sequence[TimelinePoint]) -> list[float]:
        """Where each point's column starts, and where the last one ends."""
        traffic = timeline[-1].traffic
        margin = _MARGIN * traffic or 1
        scale = (self.right - self.left) / (traffic + 2 * margin)
        inner = [round(self.left + scale * (margin + point.traffic), 2) for point in timeline[:-1]]
        return [self.left, *inner, self.right]

    def _y(self, amount: int) -> float:
        return round(self.bottom - (self.bottom - self.top) * amount / self._ceiling, 1)

    def _runs(self, values: Iterable[_Value]) -> Iterator[tuple[_Value, float, float]]:
        """Takes a value for each point, and gives each run of equal ones with its two edges."""
        end = 0
        for value, run in groupby(values):
            start, end = end, end + len(list(run))
            yield value, self._edges[start], self._edges[end]

    def _outline(self, band: int) -> str:
        tops = (self._y(sum(point.amounts[: band + 1])) for point in self._timeline)
        steps = "".join(f"V{y:g}H{end:g}" for y, _, end in self._runs(tops))
        return f"M{self.left} {self.bottom}{steps}V{self.bottom}Z"

    def _levels(self, amounts: dict[str, int], budget_name: str) -> Iterator[Level]:
        """From the top down, with labels moved apart where their lines are close."""
        label_y = -float(_LINE_HEIGHT)
        for name, amount in sorted(amounts.items(), key=lambda item: -item[1]):
            y = self._y(amount) if amount <= self._ceiling else None
            label_y = max(y or 0, label_y + _LINE_HEIGHT)
            label = f"{budget_name if name == 'budget' else name} {BYTES.format(amount)}"
            yield Level(name, amount, y, label_y, label + " \N{UPWARDS ARROW}" * (y is None))
