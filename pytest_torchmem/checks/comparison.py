"""Compares one measurement with its budgets and its baseline."""

import math
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.tolerances import Tolerances, tolerance_for
from pytest_torchmem.figures import FLOP_PARTS, IN_BASELINES, unit_of
from pytest_torchmem.measurement import Measurement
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
    at: int | None = None
    """The size n of a budget that has one. Then ``now`` is a prediction for that size."""
    of_degree: bool = False
    """The two amounts are the figure's degrees in n."""
    is_estimate: bool = False
    """``now`` is a prediction that is not exact."""
    is_conflict: bool = False
    """The baseline is missing because a merge has left it as a conflict."""

    @property
    def ratio(self) -> float:
        """The relative change; 0 if there is nothing to compare."""
        if self.expected is None or self.now is None or self.expected == self.now:
            return 0.0
        return (self.now - self.expected) / self.expected if self.expected else math.inf

    @property
    def order(self) -> tuple[Status, float, bool]:
        """Sorts the worst first. A change of degree outgrows any other."""
        if self.of_degree and self.ratio:
            return self.status, -math.inf, self.figure != "peak"
        return self.status, -min(abs(self.ratio), sys.float_info.max), self.of_degree


class Comparison(NamedTuple):
    """A measurement, the ``entry`` that would be saved for it, and how its baseline differs."""

    measurement: Measurement
    entry: Entry
    baseline: Entry | None
    findings: list[Finding]
    """Worst first, and never empty."""
    notes: tuple[Note, ...]
    """The measurement's own, and those on its environment."""
    made_first_call: bool = False
    """It was allowed more than its baseline, for a cache that it filled."""

    @property
    def is_outdated(self) -> bool:
        """Whether ``--torchmem-update`` has anything to write."""
        moved = bool(moved_figures(self.findings))
        return moved or bool(self.baseline and self.baseline.automatic != self.entry.automatic)


def moved_figures(findings: Sequence[Finding]) -> set[str]:
    """Those that differ from their baseline by more than is allowed."""
    return {one.figure for one in findings if Status.OVER_BUDGET < one.status < Status.UNCHANGED}


def check_budgets(budgets: Sequence[Budget], measurement: Measurement) -> list[Finding]:
    return [
        Finding(
            Status.OVER_BUDGET,
            budget.figure,
            budget.limit,
            amount,
            at=budget.at,
            is_estimate=budget.is_estimate_in(measurement),
        )
        for budget in budgets
        if (amount := budget.amount_in(measurement) or 0) > budget.limit
    ]


def compare(
    baseline: Entry,
    now: Entry,
    tolerances: Sequence[Tolerances],
    first_calls: Mapping[str, int] | None = None,
) -> list[Finding]:
    """A finding for each figure that moved; if none did, one for the peak.

    ``first_calls`` is how much more of each figure this run may have, for caches that it filled.
    """
    findings = []
    for figure in IN_BASELINES:
        before, after = baseline.figures.get(figure), now.figures.get(figure)
        tolerance, extra = tolerance_for(figure, tolerances), (first_calls or {}).get(figure, 0)
        varies, (low, high) = figure in baseline.ranges, baseline.range_of(figure)
        if after is None:
            if before is not None and (low > 0 or not varies):
                findings.append(Finding(Status.LOST, figure, before, after))
        elif before is None and not (varies or extra):
            findings.append(Finding(Status.NEW, figure, before, after))
        elif after < low and not tolerance.allows(figure, low, after):
            allowed = f"down to {unit_of(figure).format(low)}" if varies else str(tolerance)
            findings.append(Finding(Status.IMPROVED, figure, before or 0, after, allowed))
        elif after - extra > high and not tolerance.allows(figure, high, after - extra):
            limit = unit_of(figure).format(high + extra)
            allowed = f"up to {limit}" if varies or extra else str(tolerance)
            findings.append(Finding(Status.REGRESSED, figure, before or 0, after, allowed))
    return [*findings, *_compare_degrees(baseline, now)] or [
        overall(Status.UNCHANGED, now, baseline)
    ]


def _compare_degrees(baseline: Entry, now: Entry) -> list[Finding]:
    """No tolerance applies. A figure that only one side has is told of as a whole."""
    findings = []
    for figure in IN_BASELINES:
        before, after = baseline.degrees.get(figure), now.degrees.get(figure)
        if before == after or figure not in baseline.figures.keys() & now.figures.keys():
            continue
        if before is None or after is None:
            status = Status.NEW if before is None else Status.LOST
        else:
            status = Status.REGRESSED if after > before else Status.IMPROVED
        findings.append(Finding(status, figure, before, after, of_degree=True))
    return findings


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
            ordered += [part for part in ranked if is_flop_part(part, [finding])]
    return ordered


def is_flop_part(finding: Finding, findings: Sequence[Finding]) -> bool:
    """Whether the finding only says which part of ``flops`` moved."""
    return (
        finding.figure in FLOP_PARTS
        and finding.status is not Status.OVER_BUDGET
        and any(
            other.figure == "flops"
            and (other.status, other.of_degree) == (finding.status, finding.of_degree)
            for other in findings
        )
    )
