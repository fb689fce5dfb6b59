"""The layers and lines behind a figure, as the cells that failures and reports show."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeVar

from pytest_torchmem.checks.report_details import Breakdown, ReportDetails, SourceWithText
from pytest_torchmem.figures import FLOP_PARTS, unit_of
from pytest_torchmem.text.layer_names import told_apart
from pytest_torchmem.text.tables import place_of, shorten

_LONGEST_CELL = 120
_NEGLIGIBLE = 200  # Times smaller than the first row.
_Row = TypeVar("_Row")


class Table(NamedTuple):
    """Formatted cells, and how many ``more`` rows were left out."""

    headers: list[str]
    align: str
    """A ``<`` or a ``>`` for each column."""
    rows: list[list[str]]
    more: int


def changed_figures(details: ReportDetails) -> list[list[str]]:
    """Often one tensor moves several figures; those are grouped, to show its breakdown once."""
    groups: dict[str, list[str]] = defaultdict(list)
    for figure, breakdown in details.changes.items():
        if not (figure in FLOP_PARTS and "flops" in details.changes):
            groups[repr((unit_of(figure).noun, breakdown))].append(figure)
    return list(groups.values())


def _top_rows(rows: Sequence[_Row], most: int | None, size: Callable[[_Row], int]) -> list[_Row]:
    """The first rows, as far as they are not negligible beside the very first; or else all."""
    if most is None:
        return list(rows)
    return list(takewhile(lambda row: size(row) * _NEGLIGIBLE >= size(rows[0]), rows[:most]))


def layer_table(
    figure: str, breakdown: Breakdown, rows: int | None, *, compared: bool, width: int = 72
) -> Table:
    """A name is longer than ``width`` only if nothing can be left out of it."""
    unit, shown = unit_of(figure), _top_rows(breakdown.rows, rows, lambda one: abs(one.change))
    more = breakdown.more_rows + len(breakdown.rows) - len(shown)
    labels = told_apart([share.label for share in shown], width)
    labelled = [(shorten(a, 2 * _LONGEST_CELL), b) for a, b in zip(labels, shown, strict=True)]
    if not compared:
        cells = [[label, unit.format(share.now)] for label, share in labelled]
        return Table(["layer", "now"], "<>", cells, more)
    cells = [
        [label, *unit.format_pair(share.baseline, share.now), unit.format_change(share.change)]
        for label, share in labelled
    ]
    return Table(["layer", "baseline", "now", "change"], "<>>>", cells, more)


def line_table(figure: str, breakdown: Breakdown, rows: int | None) -> Table:
    """Where the baseline has lines, its amounts are their changes."""
    unit, cells = unit_of(figure), []
    is_change = any(line.baseline is not None for line in breakdown.lines)
    for line in _top_rows(breakdown.lines, rows, _growth_of):
        operator = line.operator + (f" x{line.count}" if line.count > 1 else "")
        texts = (operator, place_of(line.filename, line.lineno), line.text)
        amount = unit.format_change(_growth_of(line)) if is_change else unit.format(line.amount)
        cells.append([amount, *(shorten(text, _LONGEST_CELL) for text in texts)])
    more = breakdown.more_lines + len(breakdown.lines) - len(cells)
    return Table(
        ["change" if is_change else "now", "operator", "line", "source"], "><<<", cells, more
    )


def _growth_of(line: SourceWithText) -> int:
    return line.amount - (line.baseline or 0)


def edit_lines(details: ReportDetails, rows: int) -> list[str]:
    shown = [shorten(edit, 2 * _LONGEST_CELL) for edit in details.edits[:rows]]
    more = details.more_edits + len(details.edits) - len(shown)
    return [*shown, f"and {more} more"] if more else shown
