"""What ``torchmem log`` says, whatever its format."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.figures import FLOP_PARTS, unit_of
from pytest_torchmem.git.repository import SHORT_ID
from pytest_torchmem.reports.review.diff_report import entry_label
from pytest_torchmem.reports.wording import change_text
from pytest_torchmem.review.history import EntryHistory, FigureAt
from pytest_torchmem.text.tables import listed, shorten

HEADERS = ("commit", "date", "amount", "change", "in all", "subject")
ALIGN = "<<>>><"
_LONGEST_SUBJECT = 200


class Trend(NamedTuple):
    """The figures of an entry that had the same amounts in the same commits."""

    figures: list[str]
    points: list[FigureAt]

    @property
    def growth(self) -> float:
        """From the first commit to the last. A higher degree outgrows any other."""
        first, last = self.points[0], self.points[-1]
        if None not in (first.degree, last.degree) and (last.degree or 0) > (first.degree or 0):
            return math.inf
        return self._between(first, last).ratio

    @property
    def name(self) -> str:
        return listed(self.figures, len(self.figures))

    @property
    def summary(self) -> str:
        first, last, count = self.points[0], self.points[-1], len(self.points) - 1
        if not count:
            return f"{self.amount(first)} since {first.commit.id[:SHORT_ID]}"
        total = change_text(self._between(first, last))
        steps = f"{count} change{'s' * (count > 1)}"
        return f"{self.amount(first)} -> {self.amount(last)} ({total}) in {steps}"

    def amount(self, point: FigureAt) -> str:
        degree = "" if point.degree is None else f" (n^{point.degree})"
        return unit_of(self.figures[0]).format(point.amount) + degree

    def rows(self) -> list[list[str]]:
        """Under `HEADERS`, oldest first."""
        rows = []
        for before, point in zip([None, *self.points], self.points, strict=False):
            starts = (before, self.points[0]) if before else ()
            changes = [change_text(self._between(start, point)) for start in starts] or ["", ""]
            commit, date, subject = point.commit
            subject = shorten(subject, _LONGEST_SUBJECT)
            rows.append([commit[:SHORT_ID], date, self.amount(point), *changes, subject])
        return rows

    def _between(self, first: FigureAt, second: FigureAt) -> Finding:
        return Finding(Status.UNCHANGED, self.figures[0], first.amount, second.amount)


class EntryTrends(NamedTuple):
    """One entry's figures that have changed, most grown first. If none has, its peak."""

    history: EntryHistory
    trends: list[Trend]

    @property
    def label(self) -> str:
        return entry_label(self.history.test_id, self.history.place)

    @property
    def has_changed(self) -> bool:
        return len(self.trends[0].points) > 1

    @property
    def state(self) -> str:
        if removed := self.history.removed_in:
            return f"removed in {removed.id[:SHORT_ID]}"
        return "in conflict after a merge" if self.history.conflict else ""


def trends_of(histories: Sequence[EntryHistory], figures: Collection[str]) -> list[EntryTrends]:
    """Most grown first, and only of the ``figures``, if there are any."""
    found = [EntryTrends(one, trends) for one in histories if (trends := _trends(one, figures))]
    return sorted(
        found,
        key=lambda one: (
            bool(one.history.removed_in),
            not one.has_changed,
            -one.trends[0].growth,
            one.history.place,
        ),
    )


def _trends(history: EntryHistory, figures: Collection[str]) -> list[Trend]:
    known = {f: points for f, points in history.figures.items() if f in (figures or [f])}
    changed = [figure for figure, points in known.items() if len(points) > 1]
    if "flops" in changed and not figures:
        changed = [figure for figure in changed if figure not in FLOP_PARTS]
    alike: dict[object, list[str]] = defaultdict(list)
    for figure in changed or (["peak"] if "peak" in known and not figures else list(known)):
        alike[unit_of(figure), tuple(known[figure])].append(figure)
    trends = [Trend(names, known[names[0]]) for names in alike.values()]
    return sorted(trends, key=lambda trend: (-trend.growth, "peak" not in trend.figures))
