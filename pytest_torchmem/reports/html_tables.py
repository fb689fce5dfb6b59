"""The rows of the tables that a measurement opens to in the HTML report."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_torchmem.checks.comparison import Finding, Status, is_flop_part
from pytest_torchmem.checks.report_details import Breakdown, ReportDetails
from pytest_torchmem.figures import FIGURES, unit_of
from pytest_torchmem.reports.breakdowns import changed_figures
from pytest_torchmem.reports.contents import ReportRecord
from pytest_torchmem.reports.html_overview import key_findings, power_of_n
from pytest_torchmem.reports.wording import change_text, subject_of
from pytest_torchmem.text.layer_names import told_apart
from pytest_torchmem.text.tables import place_of, shorten
from pytest_torchmem.text.units import BYTES

_LONGEST_NAME, _LONGEST_TEXT = 60, 240


class FigureRow(NamedTuple):
    """A figure beside its baseline, or beside its budget."""

    name: str
    status: Status
    exactly: str
    cells: tuple[str, ...]


class PartRow(NamedTuple):
    """A layer, or a line of source."""

    amount: int
    code: str
    remarks: list[str]


def figure_rows(record: ReportRecord) -> Iterator[FigureRow]:
    details = record.details
    moved = {
        one.figure: one.status
        for one in record.findings
        if one.status is not Status.OVER_BUDGET and not one.of_degree
    }
    for figure in FIGURES:
        unit, now = unit_of(figure), details.figures.get(figure)
        before, status = (details.baseline or {}).get(figure), moved.get(figure, Status.UNCHANGED)
        if not (now or before or figure in moved):
            continue
        amounts = ["" if n is None else unit.format(n) for n in (before, now)]
        change = change_text(Finding(status, figure, before, now))
        if status in (Status.LOST, Status.NEW):
            change = status.name.lower()
        cells = (*amounts, change) if details.baseline else (amounts[1],)
        yield FigureRow(figure, status, "" if now is None else unit.format_exactly(now), cells)


def budget_rows(record: ReportRecord) -> Iterator[FigureRow]:
    details = record.details
    over = {(f.figure, f.at): f.now for f in record.findings if f.status is Status.OVER_BUDGET}
    budgets: list[tuple[str, int, int | None]] = [(*one, None) for one in details.budgets.items()]
    budgets += [(one.figure, one.limit, one.at) for one in details.budgets_at_sizes]
    for figure, limit, at in budgets:
        unit, about, now = unit_of(figure), "", details.figures.get(figure)
        if at is not None:
            curve = details.curves[figure]
            now, about = curve.at(at), "" if curve.is_exact or at in dict(curve.measured) else "~"
        if (now := over.get((figure, at), now)) is None:
            continue
        status = Status.OVER_BUDGET if now > limit else Status.UNCHANGED
        margin = f"{about}{unit.format(abs(limit - now))} {'over' if now > limit else 'left'}"
        allowed, used = unit.format_pair(limit, now)
        name = subject_of(Finding(status, figure, limit, now, at=at))
        yield FigureRow(name, status, unit.format_exactly(now), (allowed, about + used, margin))


def changes_in_order(record: ReportRecord) -> list[list[str]]:
    """Each group of figures shares a breakdown. Those that the measurement's row names lead."""
    named = [one.figure for one in key_findings(record) if one.status is not Status.UNCHANGED]

    def place(figures: list[str]) -> tuple[int, bool]:
        first = min((named.index(f) for f in figures if f in named), default=len(named))
        return first, unit_of(figures[0]) is not BYTES

    return sorted(changed_figures(record.details), key=place)


def layer_rows(figure: str, breakdown: Breakdown, *, compared: bool) -> list[PartRow]:
    """Empty where there is no layer to tell apart from the rest."""
    if all(share.layer is None for share in breakdown.rows):
        return []
    labels = told_apart([share.label for share in breakdown.rows], _LONGEST_NAME)
    return [
        PartRow(
            share.change,
            shorten(label, _LONGEST_TEXT),
            [_before_and_now(figure, share.baseline, share.now)] if compared else [],
        )
        for label, share in zip(labels, breakdown.rows, strict=True)
    ]


def knows_growth(breakdown: Breakdown) -> bool:
    """An older baseline has no lines, and none has them for every figure."""
    return any(line.baseline is not None for line in breakdown.lines)


def only_caller(breakdown: Breakdown) -> str | None:
    """Mostly one line of the user's leads to all of a library's, and is then told once."""
    callers = {line.caller for line in breakdown.lines if line.caller}
    return callers.pop() if len(callers) == 1 else None


def line_rows(figure: str, breakdown: Breakdown) -> list[PartRow]:
    rows, told = [], only_caller(breakdown)
    for line in breakdown.lines:
        operator = line.operator + (f" x{line.count}" if line.count > 1 else "")
        place = place_of(line.filename, line.lineno)
        row = _line_row(line.amount - (line.baseline or 0), line.text, operator, place)
        if line.baseline:
            row.remarks.append(_before_and_now(figure, line.baseline, line.amount))
        if line.caller and not told:
            row.remarks.append(f"called from {line.caller}")
        rows.append(row)
    return rows


def curve_findings(record: ReportRecord) -> list[Finding]:
    """Those on a degree, or on a budget at a size, that have a curve to show."""
    return [
        one
        for one in record.findings
        if (one.of_degree or one.at is not None) and one.figure in record.details.curves
        if not is_flop_part(one, record.findings)
    ]


def growing_rows(details: ReportDetails, finding: Finding) -> list[PartRow]:
    """The lines behind a curve. Where its degree rose, only those above the baseline's."""
    has_risen = finding.of_degree and finding.status is Status.REGRESSED
    rows = []
    for line in details.curves[finding.figure].lines:
        if has_risen and line.degree <= (finding.expected or 0):
            continue
        what = f"{power_of_n(line.degree)}: {line.operator}"
        what += f" in {shorten(line.layer, _LONGEST_NAME)}" if line.layer else ""
        rows.append(_line_row(line.amount, line.text, what, place_of(line.filename, line.lineno)))
    return rows


def _line_row(amount: int, text: str, operator: str, place: str) -> PartRow:
    """Where the source cannot be read, the operator stands in for it."""
    code, *rest = filter(None, [shorten(text, _LONGEST_TEXT), operator or "?", place])
    return PartRow(amount, code, [" \N{MIDDLE DOT} ".join(rest)] if rest else [])


def _before_and_now(figure: str, before: int, now: int) -> str:
    return " → ".join(unit_of(figure).format_pair(before, now))
