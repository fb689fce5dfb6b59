"""Lays out the picture of a timeline, in the units of its SVG."""

from collections.abc import Sequence
from itertools import count, groupby
from typing import NamedTuple

from pytest_torchmem.measurement import BANDS, TimelinePoint
from pytest_torchmem.text.units import BYTES

_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 836, 30, 320
_MOST_TICKS = 5
_LINE_HEIGHT = 16
_ROOM_FOR_PHASE_NAME = 70
_MARGIN = 0.02  # Of the traffic, for the states before and after the step to be seen.
_HEADROOM = 1.06
_FARTHEST_LIMIT = 2  # Times the peak. Drawing a limit beyond it would flatten the step.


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

    @property
    def has_room_for_name(self) -> bool:
        return self.width >= _ROOM_FOR_PHASE_NAME


class Level(NamedTuple):
    """A horizontal line: the peak, its budget or its baseline."""

    name: str
    amount: int
    y: float | None
    """``None`` if it is above the chart."""
    label_y: float


class Chart(NamedTuple):
    """All that the template chart.html draws."""

    areas: list[Area]
    """The highest first."""
    spans: list[PhaseSpan]
    ticks: list[tuple[float, str]]
    levels: list[Level]
    peak_x: float
    peak_y: float
    left: int = _LEFT
    right: int = _RIGHT
    top: int = _TOP
    bottom: int = _BOTTOM


def chart_of(
    timeline: Sequence[TimelinePoint], budget: int | None, baseline: int | None
) -> Chart | None:
    """``budget`` and ``baseline`` are the peak's. A step that held nothing has no chart."""
    totals = [sum(point.amounts) for point in timeline]
    if not (peak := max(totals, default=0)):
        return None
    named = {"budget": budget, "peak": peak, "baseline": baseline}
    amounts = {name: amount for name, amount in named.items() if amount is not None}
    ceiling = _HEADROOM * max(n for n in amounts.values() if n <= _FARTHEST_LIMIT * peak)
    fullest, edges = totals.index(peak), _edges(timeline)
    areas = [
        Area(band, _outline(timeline, index, edges, ceiling), at_peak)
        for index, (band, at_peak) in enumerate(zip(BANDS, timeline[fullest].amounts, strict=True))
        if any(point.amounts[index] for point in timeline)
    ]
    return Chart(
        areas[::-1],
        _spans(timeline, edges),
        _ticks(ceiling),
        _levels(amounts, ceiling),
        round((edges[fullest] + edges[fullest + 1]) / 2, 1),
        _y(peak, ceiling),
    )


def _edges(timeline: Sequence[TimelinePoint]) -> list[float]:
    """Where each point's column starts, and where the last one ends."""
    traffic = timeline[-1].traffic
    margin = _MARGIN * traffic or 1
    scale = (_RIGHT - _LEFT) / (traffic + 2 * margin)
    inner = [round(_LEFT + scale * (margin + point.traffic), 1) for point in timeline[:-1]]
    return [_LEFT, *inner, _RIGHT]


def _y(amount: int, ceiling: float) -> float:
    return round(_BOTTOM - (_BOTTOM - _TOP) * amount / ceiling, 1)


def _outline(
    timeline: Sequence[TimelinePoint], band: int, edges: list[float], ceiling: float
) -> str:
    path, position = f"M{_LEFT} {_BOTTOM}", 0
    for y, run in groupby(_y(sum(point.amounts[: band + 1]), ceiling) for point in timeline):
        position += len(list(run))
        path += f"V{y:g}H{edges[position]:g}"
    return f"{path}V{_BOTTOM}Z"


def _spans(timeline: Sequence[TimelinePoint], edges: list[float]) -> list[PhaseSpan]:
    spans, position = [], 0
    for phase, run in groupby(point.phase for point in timeline):
        start = edges[position]
        position += len(list(run))
        spans.append(PhaseSpan(phase, start, round(edges[position] - start, 1)))
    return spans


def _ticks(ceiling: float) -> list[tuple[float, str]]:
    step = next(1 << power for power in count() if (1 << power) * _MOST_TICKS >= ceiling)
    return [(_y(n, ceiling), BYTES.format(n)) for n in range(0, int(ceiling) + 1, step)]


def _levels(amounts: dict[str, int], ceiling: float) -> list[Level]:
    """From the top down, with labels moved apart where their lines are close."""
    levels, label_y = [], -float(_LINE_HEIGHT)
    for name, amount in sorted(amounts.items(), key=lambda item: -item[1]):
        y = _y(amount, ceiling) if amount <= ceiling else None
        label_y = max(y or _TOP - _LINE_HEIGHT, label_y + _LINE_HEIGHT)
        levels.append(Level(name, amount, y, label_y))
    return levels
