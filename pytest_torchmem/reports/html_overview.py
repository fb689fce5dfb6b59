"""What the HTML report says of a measurement before it is opened, and in which order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchmem.checks.comparison import Finding, Status, is_flop_part
from pytest_torchmem.figures import FIGURES, unit_of
from pytest_torchmem.reports.contents import ReportRecord
from pytest_torchmem.reports.wording import cells_of, subject_of
from pytest_torchmem.text.layer_names import told_apart
from pytest_torchmem.text.tables import place_of
from pytest_torchmem.text.units import BYTES

_BY_SIZE = (Status.MISSING, Status.NEW, Status.UNCHANGED, Status.UNCOMPARED)
"""Their measurements have no change to be ranked by."""
_LONGEST_NAME = 52
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class StatusGroup(NamedTuple):
    """The measurements that have one status, in the page's order."""

    status: Status
    records: list[ReportRecord]
    largest_peak: int
    """What a full bar stands for, or 0 if the group has no bars."""


def groups_of(records: Sequence[ReportRecord]) -> list[StatusGroup]:
    by_status = defaultdict(list)
    for record in sorted(records, key=_place_in_page):
        by_status[record.status].append(record)
    return [
        StatusGroup(status, alike, peak_of(alike[0]) if _has_bars(status, alike) else 0)
        for status, alike in by_status.items()
    ]


def _has_bars(status: Status, records: Sequence[ReportRecord]) -> bool:
    return status in _BY_SIZE and len(records) > 1


def peak_of(record: ReportRecord) -> int:
    return record.details.figures.get("peak", 0)


def _place_in_page(record: ReportRecord) -> tuple[object, ...]:
    rank = (-peak_of(record),) if record.status in _BY_SIZE else key_findings(record)[0].order
    return record.status, record.accepted, rank, _natural(record.label), record.device


def _natural(name: str) -> list[str | tuple[int, str]]:
    """Puts ``[9]`` before ``[10]``. Not by ``int``, which refuses very long numbers."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else p for i, p in enumerate(parts)]


def key_findings(record: ReportRecord) -> list[Finding]:
    """Each failed budget, or else the finding that says most; then the change in memory."""
    findings = [one for one in record.findings if not is_flop_part(one, record.findings)]
    if any(one.figure == "leak" and one.status is Status.REGRESSED for one in findings):
        # What leaks is retained too, and the leak is the news.
        findings = [f for f in findings if (f.figure, f.status) != ("retained", Status.REGRESSED)]
    findings.sort(key=_importance)
    shown = [one for one in findings if one.status is Status.OVER_BUDGET] or findings[:1]
    rest = findings[len(shown) :]
    if _is_change_in_memory(shown[0]):
        return shown + sorted(rest, key=lambda one: one.order)[:1]
    if memory := next(filter(_is_change_in_memory, rest), None):
        return [*shown, memory]
    if any(one.figure == "peak" and one.at is None and not one.of_degree for one in shown):
        return shown + [one for one in rest if one.status is not Status.UNCOMPARED][:1]
    before = (record.details.baseline or {}).get("peak")
    return [*shown, Finding(Status.UNCHANGED, "peak", before, peak_of(record))]


def _importance(finding: Finding) -> tuple[object, ...]:
    """FLOPs often grow by the most, but it is memory that runs out."""
    figure = finding.figure
    kind = figure != "leak", unit_of(figure) is not BYTES, figure != "peak"
    return finding.status, not finding.of_degree, kind, finding.order


def _is_change_in_memory(finding: Finding) -> bool:
    is_memory = unit_of(finding.figure) is BYTES and finding.figure != "communication"
    has_moved = finding.status in (Status.REGRESSED, Status.IMPROVED)
    return is_memory and has_moved and not finding.of_degree


def finding_cells(finding: Finding) -> tuple[str, str, str]:
    """Its subject, its amounts, and its change."""
    subject, *_, change = cells_of(finding)
    unit, expected, now = unit_of(finding.figure), finding.expected, finding.now
    show = power_of_n if finding.of_degree else unit.format
    if finding.of_degree:
        subject = f"{finding.figure} grows as"
    elif finding.figure == "leak":
        subject = "leak per step"
    if now is None:
        return subject, "" if expected is None else f"was {show(expected)}", change
    if expected is None or finding.status is Status.UNCHANGED:
        return subject, show(now), change
    if finding.of_degree:
        return subject, f"{show(expected)} → {show(now)}", f"degree {change}"
    before, after = unit.format_pair(expected, now)
    if finding.status is not Status.OVER_BUDGET:
        return subject, f"{before} → {after}", change
    if now <= expected:  # torch can refuse a program memory that its GPU seems to have.
        return subject, f"{after} of {before}", "refused"
    about = "~" * finding.is_estimate
    return subject, f"{about}{after} > {before}", f"{about}{show(now - expected)} over"


def power_of_n(degree: int) -> str:
    return {0: "constant", 1: "n"}.get(degree, f"n{str(degree).translate(_SUPERSCRIPTS)}")


def causes_for(record: ReportRecord) -> list[str]:
    """Where no difference from a baseline explains a failure, what else is known of it."""
    first = key_findings(record)[0]
    if record.details.causes or not record.status.is_bad:
        return record.details.causes
    if first.is_conflict:
        return ["two merged branches changed its baseline differently"]
    if first.status is Status.MISSING:
        return ["the test is new or renamed"]
    if first.status is Status.LOST:
        spec = FIGURES[first.figure]
        reason = "Only measure_scaling gives it." if first.of_degree else spec.if_absent
        return [f"{subject_of(first)} is no longer measured. {reason}".rstrip()]
    return list(filter(None, [_largest_part(record, first)]))


def _largest_part(record: ReportRecord, finding: Finding) -> str:
    if finding.at is not None:
        if not (lines := record.details.curves[finding.figure].lines):
            return ""
        what = _at_line(lines[0].operator, lines[0].filename, lines[0].lineno)
        return f"grows fastest, as {power_of_n(lines[0].degree)}: {what}"
    figure = FIGURES[finding.figure].explained_by or finding.figure
    if not (parts := record.details.largest.get(figure)):
        return ""
    opening, unit = f"largest part of {figure}", unit_of(figure)
    if parts.rows and (layer := parts.rows[0]).layer is not None:
        (name,) = told_apart([layer.label], _LONGEST_NAME)
        return f"{opening}: {unit.format(layer.now)} in {name}"
    line = parts.lines[0]
    what = _at_line(line.operator, line.filename, line.lineno)
    return f"{opening}: {unit.format(line.amount)} by {what}"


def _at_line(operator: str, filename: str | None, lineno: int | None) -> str:
    return f"{operator}, at {place_of(filename, lineno)}" if filename else operator
