"""The layers and lines that a failure shows."""

from collections.abc import Iterator, Sequence

from pytest_torchmem.checks.causes import leading_figure
from pytest_torchmem.checks.comparison import Comparison, Finding, Status
from pytest_torchmem.checks.report_details import Breakdown, change_in, largest_in
from pytest_torchmem.curves import Curve
from pytest_torchmem.figures import FIGURES, FLOP_PARTS, PER_LAYER, parts_of, unit_of
from pytest_torchmem.measurement import curves_of
from pytest_torchmem.reports.breakdowns import layer_table, line_table
from pytest_torchmem.text.tables import place_of, printable, shorten, table
from pytest_torchmem.text.units import FLOPS

_LONGEST_NAME = 52


def tables_for(
    comparison: Comparison, findings: Sequence[Finding], rows: int, *, verbose: bool
) -> list[list[str]]:
    """Unless ``verbose``, those of one figure: the others have mostly moved for the same cause."""
    found: list[list[str]] = []
    for tables in _tables_by_figure(comparison, findings, rows):
        found += [lines for lines in tables if lines and lines not in found]
        if found and not verbose:
            break
    return found


def _tables_by_figure(
    comparison: Comparison, findings: Sequence[Finding], rows: int
) -> Iterator[list[list[str]]]:
    baseline, curves = comparison.baseline, curves_of(comparison.measurement)
    regressed = [one for one in findings if one.status is Status.REGRESSED]
    over = [one for one in findings if one.status is Status.OVER_BUDGET]
    for finding in [*regressed, *over]:
        if (finding.of_degree or finding.at is not None) and finding.figure in curves:
            least = (finding.expected or 0) + 1 if finding.of_degree else 0
            yield [_growing_lines(finding.figure, curves[finding.figure], least, rows)]
    if baseline and (moved := [one.figure for one in regressed if not one.of_degree]):
        moved = [f for f in moved if not (f in FLOP_PARTS and "flops" in moved)]
        for figure in dict.fromkeys([leading_figure(baseline, comparison.entry, moved), *moved]):
            if figure in PER_LAYER and (breakdown := change_in(figure, comparison)):
                yield _breakdown_lines(figure, breakdown, rows, compared=True)
    for finding in over:
        figure = FIGURES[finding.figure].explained_by or finding.figure
        if figure == "total":
            amounts, unit = comparison.entry.figures, unit_of(figure)
            parts = [(f, unit.format(amounts[f])) for f in parts_of(figure) if f in amounts]
            yield [table(parts, "<>")]
        elif finding.at is None and (breakdown := largest_in(figure, comparison)):
            yield _breakdown_lines(figure, breakdown, rows, compared=False)


def _breakdown_lines(
    figure: str, breakdown: Breakdown, rows: int, *, compared: bool
) -> list[list[str]]:
    unit, layers = unit_of(figure), []
    if any(share.layer is not None for share in breakdown.rows):
        cells = layer_table(figure, breakdown, rows, compared=compared, width=_LONGEST_NAME)
        layers = table(cells.rows, cells.align, [f"{figure}, by layer", *cells.headers[1:]])
        if cells.more:
            amount = sum(share.change for share in breakdown.rows[len(cells.rows) :])
            total = unit.format_change(amount) if compared else unit.format(amount)
            layers.append(f"and {cells.more} more, {total} in all")
    cells = line_table(figure, breakdown, rows)
    if not cells.rows:
        return [layers]
    noun = "operators" if unit is FLOPS else "tensors"
    is_known = breakdown.lines[0].baseline is not None
    title = f"new or larger {noun}" if is_known else f"largest {noun} behind it"
    shown = breakdown.lines[: len(cells.rows)]
    callers = list(dict.fromkeys(line.caller for line in shown if line.caller))[: 1 + rows // 5]
    own_lines = [f"called from {printable(caller)}" for caller in callers]
    return [layers, [title, *table(cells.rows, cells.align), *own_lines]]


def _growing_lines(figure: str, curve: Curve, least_degree: int, rows: int) -> list[str]:
    unit = unit_of(figure)
    cells = [
        (
            f"n^{line.degree}",
            unit.format(line.amount),
            line.operator,
            place_of(line.filename, line.lineno),
            shorten(line.text, 100),
        )
        for line in curve.lines[:rows]
        if line.degree >= least_degree
    ]
    title = f"what grows fastest in {figure}, with its amount at n={curve.measured[-1][0]:,}"
    return [title, *table(cells, "<><<<")] if cells else []
