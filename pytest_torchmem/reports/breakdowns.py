"""The layers and lines behind a figure, as the cells that failures and reports show."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from pytest_torchmem.checks.report_details import Breakdown, ReportDetails
from pytest_torchmem.figures import FLOP_PARTS, unit_of
from pytest_torchmem.text.tables import short_path, shorten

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


def top_rows(rows: Sequence[_Row], most: int, size: Callable[[_Row], int]) -> list[_Row]:
    """The first rows, without those that are negligible beside the very first."""
    return [row for row in rows[:most] if size(row) * _NEGLIGIBLE >= size(rows[0])]


def layer_table(figure: str, breakdown: Breakdown, rows: int, *, compared: bool) -> Table:
    unit, shown = unit_of(figure), top_rows(breakdown.layers, rows, lambda one: abs(one.change))
    more = breakdown.more_layers + len(breakdown.layers) - len(shown)
    labelled = [(shorten(share.label, _LONGEST_CELL), share) for share in shown]
    if not compared:
        cells = [[label, unit.format(share.now)] for label, share in labelled]
        return Table(["layer", "now"], "<>", cells, more)
    cells = [
        [label, *unit.format_pair(share.baseline, share.now), unit.format_change(share.change)]
        for label, share in labelled
    ]
    return Table(["layer", "baseline", "now", "change"], "<>>>", cells, more)


def line_table(figure: str, breakdown: Breakdown, rows: int) -> Table:
    cells = []
    for line in top_rows(breakdown.lines, rows, lambda line: line.amount):
        operator = line.operator + (f" x{line.count}" if line.count > 1 else "")
        place = f"{short_path(line.filename)}:{line.lineno}" if line.filename else ""
        texts = (shorten(text, _LONGEST_CELL) for text in (operator, place, line.text))
        cells.append([unit_of(figure).format(line.amount), *texts])
    more = breakdown.more_lines + len(breakdown.lines) - len(cells)
    return Table(["now", "operator", "line", "source"], "><<<", cells, more)


def edit_lines(details: ReportDetails, rows: int) -> list[str]:
    shown = [shorten(edit, 2 * _LONGEST_CELL) for edit in details.edits[:rows]]
    more = details.more_edits + len(details.edits) - len(shown)
    return [*shown, f"and {more} more"] if more else shown
