"""What report files show of a measurement besides its findings, cut to a fixed number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchmem.checks.blame import LayerShare, edits_between, layer_shares, sources_behind
from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.comparison import Comparison, Status
from pytest_torchmem.figures import FIGURES, PER_LAYER
from pytest_torchmem.measurement import Source, TimelinePoint, figures_of, timeline_of
from pytest_torchmem.notes import Note

_ROWS = 20


@dataclass(frozen=True)
class SourceWithText:
    """A `Source` with its text, which only the process that ran the test is sure to find."""

    amount: int
    count: int
    operator: str
    filename: str | None
    lineno: int | None
    text: str


class Breakdown(NamedTuple):
    """The layers and lines behind a figure, or behind a change in it."""

    layers: list[LayerShare]
    more_layers: int
    lines: list[SourceWithText]
    more_lines: int


class ReportDetails(NamedTuple):
    """Its fields are keys of the JSON report, which docs/reports.md explains."""

    figures: dict[str, int]
    headroom: int | None
    budgets: dict[str, int]
    baseline: dict[str, int] | None
    notes: tuple[Note, ...]
    largest: dict[str, Breakdown]
    """Of the peak, and of each figure that is over its budget."""
    changes: dict[str, Breakdown]
    """Of each figure in which a layer differs from the baseline, by however little."""
    edits: list[str]
    more_edits: int
    timeline: tuple[TimelinePoint, ...]


def details_of(comparison: Comparison, budgets: Sequence[Budget]) -> ReportDetails:
    measurement, entry, baseline = comparison.measurement, comparison.entry, comparison.baseline
    figures = figures_of(measurement)
    limits = {budget.figure: budget.limit for budget in budgets if budget.figure in figures}
    over = [found.figure for found in comparison.findings if found.status is Status.OVER_BUDGET]
    largest = {
        figure: _breakdown(layer_shares(figure, None, entry), sources_behind(sources, ()))
        for figure in ("peak", *over)
        if (sources := measurement.sources.get(figure))
    }
    changes, edits = {}, []
    if baseline:
        layer_edits = edits_between(baseline, entry)
        edits = [line for lines in layer_edits.sentences().values() for line in lines]
        # The figures with a finding come first, and in its order.
        for figure in dict.fromkeys([*(found.figure for found in comparison.findings), *PER_LAYER]):
            in_both = figure in PER_LAYER and figure in baseline.figures and figure in entry.figures
            if in_both and (shares := layer_shares(figure, baseline, entry)):
                grown = [share for share in shares if share.change > 0]
                sources = measurement.sources.get(figure, ()) if grown else ()
                shares.sort(key=lambda share: -abs(share.change))
                behind = sources_behind(sources, grown, layer_edits.changed)
                changes[figure] = _breakdown(shares, behind)
    return ReportDetails(
        {f: n for f, n in figures.items() if f in limits or not FIGURES[f].varies},
        measurement.headroom,
        limits,
        baseline.figures if baseline else None,
        comparison.notes,
        largest,
        changes,
        edits[:_ROWS],
        len(edits[_ROWS:]),
        timeline_of(measurement),
    )


def with_text(one: Source) -> SourceWithText:
    return SourceWithText(one.amount, one.count, one.operator, one.filename, one.lineno, one.text)


def _breakdown(shares: list[LayerShare], sources: list[Source]) -> Breakdown:
    lines = list(map(with_text, sources[:_ROWS]))
    return Breakdown(shares[:_ROWS], len(shares[_ROWS:]), lines, len(sources[_ROWS:]))
