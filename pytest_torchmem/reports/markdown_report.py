"""The Markdown report, for a pull request's comment or a CI step's summary."""

import html
import re
from collections.abc import Iterator, Sequence

from pytest_torchmem.checks.comparison import Status, is_flop_part
from pytest_torchmem.checks.report_details import Breakdown
from pytest_torchmem.reports import breakdowns
from pytest_torchmem.reports.contents import Report, ReportRecord
from pytest_torchmem.reports.markdown_text import MAX_BYTES, backticks_for, code_span
from pytest_torchmem.reports.truncation import Section, truncate
from pytest_torchmem.reports.wording import STATUS_WORDS, cells_of, labels_by_note
from pytest_torchmem.text.tables import printable, shorten, table, wrap
from pytest_torchmem.text.units import BYTES

_ROWS = 6
_LONGEST_NAME = 160
_LONGEST_NOTE = 600
_LONGEST_CAUSE = 240
_NAMED_PER_NOTE = 3
_HEADER = "| Status | Test | Figure | Baseline | Now | Change |\n|---|---|---|--:|--:|--:|\n"
_HEADER_WITH_CAUSE = _HEADER.replace("|\n|", "| Cause |\n|").replace(":|\n", ":|---|\n")


def render(report: Report) -> str:
    moved = [record for record in report.records if record.status <= Status.IMPROVED]
    rest = [record for record in report.records if record.status > Status.IMPROVED]
    opening = f"## torchmem: {report.counts_text}\n\n"
    if against := report.against:
        name, gone = code_span(str(against.revision), _LONGEST_NAME), len(against.gone)
        opening += f"Compared with the baselines of {name}."
        opening += f" **Gone since then: {gone}**, listed at the end." * bool(gone) + "\n\n"
    if report.warning:
        opening += f"**{report.warning}**\n\n"
    advice = re.sub(r"--[\w-]+|memory_budget", r"`\g<0>`", report.advice)
    closing_lines = [shorten(line, _LONGEST_NOTE) + "\n" for line in report.closing_lines]
    fence = backticks_for("".join(closing_lines), 3)
    # A short table is left open, unless it would distract from a change.
    folded = bool(moved) or len(rest) > 2 * _ROWS
    others = f"{len(rest)} {'other ' * bool(moved)}measurement{'s' * (len(rest) != 1)}"
    changed = [_rows(record, with_cause=True) for record in moved]
    sections = [
        Section("changed measurements", _HEADER_WITH_CAUSE, changed, f"\n{advice}\n\n"),
        Section("breakdowns by layer", "", [text for r in moved if (text := _layers(r))], ""),
        Section(
            "other measurements",
            f"<details><summary>{others}</summary>\n\n" * folded + _HEADER,
            list(map(_rows, rest)),
            "\n" + "</details>\n\n" * folded,
            dispensable=True,
        ),
        Section("notes", "Notes:\n\n", _notes(report.records), "\n"),
        Section("closing lines", f"{fence}text\n", closing_lines, f"{fence}\n\n"),
    ]
    return truncate(opening, sections, MAX_BYTES).rstrip() + "\n"


def _rows(record: ReportRecord, *, with_cause: bool = False) -> str:
    name = code_span(record.label, _LONGEST_NAME)
    if record.device != "cpu":
        name += f" on {code_span(record.device, _LONGEST_NAME)}"
    if record.fails_unseen:
        name += " (the test did not pass)"
    rows: list[str] = []
    for finding in record.findings:
        if not is_flop_part(finding, record.findings):
            figure, *amounts = cells_of(finding)
            status = STATUS_WORDS[finding.status]
            if finding.status.is_bad:
                status = f"**{status}**" + ", accepted" * record.accepted
            cells = [
                status,
                "" if rows else name.replace("|", r"\|"),
                figure + " (predicted)" * record.predicted,
                *amounts,
            ]
            # Otherwise a narrow column would break the line between a number and its unit.
            cells[3:] = [cell.replace(" ", "\N{NO-BREAK SPACE}") for cell in cells[3:]]
            if with_cause:
                causes = () if rows else record.details.causes
                cells.append(
                    "; ".join(code_span(one, _LONGEST_CAUSE) for one in causes).replace("|", r"\|")
                )
            rows.append(f"| {' | '.join(cells)} |\n")
    return "".join(rows)


def _layers(record: ReportRecord) -> str:
    details, predicted = record.details, " (predicted)" * record.predicted
    over = [f.figure for f in record.findings if f.status is Status.OVER_BUDGET]
    moved = {f.figure for f in record.findings if f.status in (Status.REGRESSED, Status.IMPROVED)}
    paragraphs = []
    for figure in over:
        if breakdown := details.largest.get(figure):
            paragraphs.append([f"{figure}{predicted}, over budget"])
            paragraphs += _tables(figure, breakdown, compared=False)
    for figures in breakdowns.changed_figures(details):
        if moved.intersection(figures):
            paragraphs.append([f"change in {' and '.join(figures)}{predicted}"])
            paragraphs += _tables(figures[0], details.changes[figures[0]], compared=True)
    if over:
        advice = (f"{BYTES.format(one.saves)} less peak: {one.text}" for one in details.advice)
        paragraphs.append([line for text in advice for line in wrap(printable(text), 96, "  ")])
    paragraphs.append(list(map(printable, breakdowns.edit_lines(details, _ROWS))))
    text = "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
    if not text:
        return ""
    name = html.escape(shorten(printable(record.label), _LONGEST_NAME))
    fence = backticks_for(text, 3)
    return (
        f"<details><summary>Layers and lines of <code>{name}</code></summary>\n\n"
        f"{fence}text\n{text}\n{fence}\n\n</details>\n\n"
    )


def _tables(figure: str, breakdown: Breakdown, *, compared: bool) -> Iterator[list[str]]:
    layers = breakdowns.layer_table(figure, breakdown, _ROWS, compared=compared)
    for cells in (layers, breakdowns.line_table(figure, breakdown, _ROWS)):
        lines = table(cells.rows, cells.align, cells.headers) if cells.rows else []
        yield [f"  {line}" for line in lines + [f"and {cells.more} more"] * bool(cells.more)]


def _notes(records: Sequence[ReportRecord]) -> list[str]:
    items = []
    for text, labels in labels_by_note((one.label, one.details.notes) for one in records).items():
        who = ", ".join(code_span(label, _LONGEST_NAME) for label in labels[:_NAMED_PER_NOTE])
        if more := len(labels[_NAMED_PER_NOTE:]):
            who += f" and {more} more"
        items.append(f"- On {who}: {code_span(text, _LONGEST_NOTE)}\n")
    return items
