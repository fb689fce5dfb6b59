"""Compares one measurement with its budgets and its baseline."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.tolerances import Tolerances, tolerance_for
from pytest_torchmem.figures import FLOP_PARTS, IN_BASELINES
from pytest_torchmem.measurement import Measurement, figures_of
from pytest_torchmem.notes import Note


class Status(IntEnum):
    """What a comparison found, worst first."""

    OVER_BUDGET = 0
    REGRESSED = 1
    LOST = 2
    """The baseline has the figure and the measurement does not, so it goes unchecked."""
    MISSING = 3
    """There is no entry, though the project has others."""
    IMPROVED = 4
    NEW = 5
    UNCHANGED = 6
    UNCOMPARED = 7

    @property
    def is_bad(self) -> bool:
        return self <= Status.MISSING

    def fails(self, *, strict: bool) -> bool:
        return self.is_bad or (strict and self in (Status.IMPROVED, Status.NEW))


class Finding(NamedTuple):
    """What the comparison found for one figure."""

    status: Status
    figure: str
    expected: int | None
    """The baseline's amount, or the budget's limit."""
    now: int | None
    tolerance: str = ""

    @property
    def ratio(self) -> float:
        """The relative change; 0 if there is nothing to compare."""
        if self.expected is None or self.now is None or self.expected == self.now:
            return 0.0
        return (self.now - self.expected) / self.expected if self.expected else math.inf

    @property
    def order(self) -> tuple[Status, float]:
        """Sorts the worst first."""
        return self.status, -abs(self.ratio)


class Comparison(NamedTuple):
    """A measurement, the ``entry`` that would be saved for it, and how its baseline differs."""

    measurement: Measurement
    entry: Entry
    baseline: Entry | None
    findings: list[Finding]
    """Worst first, and never empty."""
    notes: tuple[Note, ...]
    """The measurement's own, and those on its environment."""

    @property
    def is_outdated(self) -> bool:
        """Whether ``--torchmem-update`` has anything to write."""
        moved = bool(moved_figures(self.findings))
        return moved or bool(self.baseline and self.baseline.automatic != self.entry.automatic)


def moved_figures(findings: Sequence[Finding]) -> set[str]:
    """Those that differ from their baseline by more than is allowed."""
    return {one.figure for one in findings if Status.OVER_BUDGET < one.status < Status.UNCHANGED}


def check_budgets(budgets: Sequence[Budget], measurement: Measurement) -> list[Finding]:
    figures = figures_of(measurement)
    return [
        Finding(Status.OVER_BUDGET, figure, limit, figures[figure])
        for figure, limit, _ in budgets
        if figures.get(figure, 0) > limit
    ]


def compare(baseline: Entry, now: Entry, tolerances: Sequence[Tolerances]) -> list[Finding]:
    """A finding for each figure that moved; if none did, one for the peak."""
    findings = []
    for figure in IN_BASELINES:
        before, after = baseline.figures.get(figure), now.figures.get(figure)
        tolerance = tolerance_for(figure, tolerances)
        if before is not None and after is not None:
            if not tolerance.allows(figure, before, after):
                status = Status.REGRESSED if after > before else Status.IMPROVED
                findings.append(Finding(status, figure, before, after, str(tolerance)))
        elif before != after:
            status = Status.NEW if before is None else Status.LOST
            findings.append(Finding(status, figure, before, after))
    return findings or [overall(Status.UNCHANGED, now, baseline)]


def overall(status: Status, now: Entry, baseline: Entry | None = None) -> Finding:
    """A finding about the entry as a whole. It shows the peak."""
    before = baseline.figures.get("peak") if baseline else None
    return Finding(status, "peak", before, now.figures.get("peak"))


def worst_first(findings: Sequence[Finding]) -> list[Finding]:
    """Sorts the findings, but keeps ``flops_forward`` and the like right after ``flops``."""
    ranked = sorted(findings, key=lambda finding: finding.order)
    ordered = []
    for finding in ranked:
        if not is_flop_part(finding, ranked):
            ordered.append(finding)
        if finding.figure == "flops":
            ordered += [f for f in ranked if f.status is finding.status and is_flop_part(f, ranked)]
    return ordered


def is_flop_part(finding: Finding, findings: Sequence[Finding]) -> bool:
    """Whether the finding only says which part of ``flops`` moved."""
    return (
        finding.figure in FLOP_PARTS
        and finding.status is not Status.OVER_BUDGET
        and any(other.figure == "flops" and other.status is finding.status for other in findings)
    )
