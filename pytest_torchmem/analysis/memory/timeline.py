"""Memory over a step, by band, in a bounded number of points.

Its axis is traffic: the bytes allocated and freed so far. Unlike time, that is the same on every
run, and an optimizer's thousands of scalars take up almost none of it. Each bucket of the axis
keeps only its fullest moment, and the buckets double in length as the step goes on.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter

from pytest_torchmem.analysis.memory.live_set import Allocation, LiveSet
from pytest_torchmem.measurement import BANDS, TimelinePoint

MOST_BUCKETS = 256
_OUTPUTS = "outputs"  # Activations if the step turns out to have no backward pass.


@dataclass(slots=True)
class _Point:
    """The state after one allocation or free."""

    time: int
    """How many allocations and frees came before."""
    traffic: int
    middle: int
    """The middle of its own event on the axis, so that a large event gets a bucket to itself."""
    level: int
    """The set's size, less backdated allocations, which raise all earlier points alike."""
    phase: str
    changes: Counter[str] = field(default_factory=Counter)
    """By band, since the point before, of the allocations that have been freed."""


class TimelineLiveSet(LiveSet):
    """Also keeps a timeline. An allocation's band is certain, and is drawn, once it is freed."""

    def __init__(self, phase: Callable[[], str]) -> None:
        """``phase`` gives the figure that FLOPs would now be charged to."""
        super().__init__()
        self._read_phase = phase
        self._phase = ""
        self._time = 0
        self._traffic = self._traffic_before = 0
        self._bucket_width = 1
        self._backdated = 0
        self._born: dict[Allocation, int] = {}
        self._points: list[_Point] = []
        self._changes: Counter[str] = Counter()  # For the point after the last.
        self._backward_started = self._module_returned = 0

    def add(self, allocation: Allocation) -> None:
        super().add(allocation)
        self._born[allocation] = self._time
        if allocation.is_new:
            self._traffic += allocation.size
            # Frees keep the phase: those just after a backward pass start no forward pass.
            self._phase = self._read_phase().removeprefix("flops_")

    def backdate(self, allocation: Allocation) -> None:
        super().backdate(allocation)
        self._born[allocation] = 0
        self._backdated += allocation.size

    def remove(self, allocation: Allocation) -> None:
        if allocation in self:
            super().remove(allocation)
            self._traffic += allocation.size
            born = self._born.pop(allocation)
            if (first := self._first_point_from(born)) < len(self._points):
                band = self._band(allocation, born)
                self._points[first].changes[band] += allocation.size
                self._changes[band] -= allocation.size
            self._add_point()

    def mark(self) -> None:
        super().mark()
        self._add_point()

    def backward_starts(self) -> None:
        self._backward_started = self._time

    def module_returns(self) -> None:
        self._module_returned = self._time

    def points_by_band(self) -> tuple[TimelinePoint, ...]:
        """The fullest moment of each bucket, and the present one."""
        points = list(self._points)
        if points[-1].time < self._latest.time:
            points.append(replace(self._latest, changes=self._changes))
        changes = [point.changes.copy() for point in points]
        for allocation, born in self._born.items():
            changes[self._first_point_from(born)][self._band(allocation, born)] += allocation.size
        opening = next((point.phase for point in points if point.phase), "forward")
        timeline, alive = [], Counter[str]()
        for point, change in zip(points, changes, strict=True):
            change["temporaries" if self._backward_started else "activations"] += change[_OUTPUTS]
            alive.update(change)
            amounts = tuple(alive[band] for band in BANDS)
            timeline.append(TimelinePoint(point.traffic, point.phase or opening, amounts))
        return tuple(timeline)

    def _first_point_from(self, time: int) -> int:
        return bisect_left(self._points, time, key=attrgetter("time"))

    def _band(self, allocation: Allocation, born: int) -> str:
        if allocation.owners:
            return allocation.owners[0].role.value
        if not allocation.is_new:
            return "tracked"
        if born < self._backward_started:
            return "activations"
        return _OUTPUTS if born < self._module_returned else "temporaries"

    def _add_point(self) -> None:
        middle = (self._traffic_before + self._traffic) // 2
        if middle >= self._bucket_width * MOST_BUCKETS:
            self._bucket_width = 1 << (middle // MOST_BUCKETS).bit_length()
            points, self._points = self._points, []
            later, self._changes = self._changes, Counter()
            for point in points:
                self._changes.update(point.changes)
                self._offer(point)
            self._changes.update(later)
        level = self.size - self._backdated
        self._latest = _Point(self._time, self._traffic, middle, level, self._phase)
        self._offer(self._latest)
        self._time += 1
        self._traffic_before = self._traffic

    def _offer(self, point: _Point) -> None:
        """Keeps it if it is the fullest of its bucket so far."""
        points = self._points
        if points and points[-1].middle // self._bucket_width == point.middle // self._bucket_width:
            if point.level <= points[-1].level:
                return
            self._changes.update(points.pop().changes)
        point.changes, self._changes = self._changes, Counter()
        points.append(point)
