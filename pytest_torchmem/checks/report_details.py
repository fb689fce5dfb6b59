"""What report files show of a measurement besides its findings, cut to a fixed number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchmem.checks.blame import LayerShare, edits_between, folded, layer_shares
from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.comparison import Comparison, Status
from pytest_torchmem.checks.explanation import explain
from pytest_torchmem.checks.grown_lines import GrownSource, grown_sources
from pytest_torchmem.curves import Curve
from pytest_torchmem.figures import FIGURES, PER_LAYER
from pytest_torchmem.measurement import (
    Advice,
    Source,
    TimelinePoint,
    across_layers,
    caller_of,
    curves_of,
    figures_of,
    timeline_of,
)
from pytest_torchmem.notes import Note
from pytest_torchmem.text.tables import quoted_line

ROWS_IN_JSON = 20
_MOST_ROWS = 100
_MOST_ADVICE = 3
_LOWERED_WITH_PEAK = ("peak", "reserved", "rss", "gpu_process")
_LOWERS_ACTIVATIONS = ("checkpoint", "no-grad", "fused-attention")


@dataclass(frozen=True)
class SourceWithText:
    """A `Source` with its text, which only the process that ran the test is sure to find."""

    amount: int
    count: int
    operator: str
    filename: str | None
    lineno: int | None
    text: str
    baseline: int | None = None
    """Its amount in the baseline, where it is compared and that is known."""
    caller: str | None = None
    """For a library's line, the place and text of the user's line that has led to it."""


class Breakdown(NamedTuple):
    """The layers and lines behind a figure, or behind a change in it."""

    layers: list[LayerShare]
    """Each by its own name, for programs."""
    more_layers: int
    lines: list[SourceWithText]
    more_lines: int
    rows: list[LayerShare]
    """For people: repeated layers are summed, and a change has only those that moved its way."""
    more_rows: int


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
    causes: list[str]
    """Why it has moved: the lines with which its failure opens."""
    advice: tuple[Advice, ...]
    curves: dict[str, Curve]
    budgets_at_sizes: list[Budget]
    """Those on one of the ``curves``, whether they hold or not."""


def details_of(
    comparison: Comparison, budgets: Sequence[Budget], *, advice: bool = False
) -> ReportDetails:
    """Without ``advice``, it has some only for a failed budget, since working it out is slow."""
    measurement, entry, baseline = comparison.measurement, comparison.entry, comparison.baseline
    figures, findings = figures_of(measurement), comparison.findings
    limits = {one.figure: one.limit for one in budgets if one.figure in figures and one.at is None}
    over = [found.figure for found in findings if found.status is Status.OVER_BUDGET]
    largest = {f: parts for f in ("peak", *over) if (parts := largest_in(f, comparison))}
    # The figures with a finding come first, and in its order.
    in_order = dict.fromkeys([*(found.figure for found in findings), *PER_LAYER])
    changes = {f: parts for f in in_order if (parts := change_in(f, comparison))}
    sentences = edits_between(baseline, entry).sentences() if baseline else {}
    edits = [line for lines in sentences.values() for line in lines]
    curves = dict(curves_of(measurement))
    return ReportDetails(
        {f: n for f, n in figures.items() if f in limits or not FIGURES[f].varies},
        measurement.headroom,
        limits,
        baseline.figures if baseline else None,
        comparison.notes,
        largest,
        changes,
        edits[:ROWS_IN_JSON],
        len(edits[ROWS_IN_JSON:]),
        timeline_of(measurement),
        explain(comparison).main,
        measurement.advice[:_MOST_ADVICE] if advice else advice_for(comparison),
        curves,
        [one for one in budgets if one.at is not None and one.figure in curves],
    )


def advice_for(comparison: Comparison) -> tuple[Advice, ...]:
    """The best for the budgets that have failed. Its savings hold only at the measured size."""
    findings = comparison.findings
    over = {one.figure for one in findings if one.status is Status.OVER_BUDGET and one.at is None}
    if over.intersection(_LOWERED_WITH_PEAK):
        return comparison.measurement.advice[:_MOST_ADVICE]
    if over.intersection(("activations", "total")):
        fitting = [a for a in comparison.measurement.advice if a.code in _LOWERS_ACTIVATIONS]
        return tuple(fitting[:_MOST_ADVICE])
    return ()


def largest_in(figure: str, comparison: Comparison) -> Breakdown | None:
    if not (sources := comparison.measurement.sources.get(figure)):
        return None
    shares = layer_shares(figure, None, comparison.entry)
    return _breakdown(shares, shares, [GrownSource(one, None) for one in across_layers(sources)])


def change_in(figure: str, comparison: Comparison) -> Breakdown | None:
    baseline, entry = comparison.baseline, comparison.entry
    if not (baseline and figure in PER_LAYER and figure in entry.figures):
        return None
    if figure not in baseline.figures or not (shares := layer_shares(figure, baseline, entry)):
        return None
    shares.sort(key=lambda share: -abs(share.change))
    change = entry.figures[figure] - baseline.figures[figure]
    has_grown = change >= 0 and any(share.change > 0 for share in shares)
    sources = grown_sources(figure, comparison.measurement, baseline, entry) if has_grown else []
    return _breakdown(shares, [one for one in shares if one.change * change >= 0], sources)


def with_text(one: Source, baseline: int | None = None) -> SourceWithText:
    caller = caller_of(one)
    place = one.operator, one.filename, one.lineno, one.text
    return SourceWithText(one.amount, one.count, *place, baseline, caller and quoted_line(*caller))


def _breakdown(
    shares: list[LayerShare], shown: list[LayerShare], sources: list[GrownSource]
) -> Breakdown:
    rows = sorted(folded(shown), key=lambda share: -abs(share.change))
    return Breakdown(
        shares[:ROWS_IN_JSON],
        len(shares[ROWS_IN_JSON:]),
        [with_text(*one) for one in sources[:_MOST_ROWS]],
        len(sources[_MOST_ROWS:]),
        rows[:_MOST_ROWS],
        len(rows[_MOST_ROWS:]),
    )
