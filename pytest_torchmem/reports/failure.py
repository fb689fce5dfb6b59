"""The message of a failed test: what moved, where, and what to do next."""

from collections.abc import Iterable, Sequence

from pytest_torchmem.baselines.entries import device_kind, is_predicted
from pytest_torchmem.checks.blame import LayerShare, edits_between, layer_shares, sources_behind
from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.comparison import Comparison, Finding, Status, is_flop_part
from pytest_torchmem.checks.report_details import Breakdown
from pytest_torchmem.figures import FIGURES, PER_LAYER, parts_of, unit_of
from pytest_torchmem.measurement import source_lines
from pytest_torchmem.notes import Note
from pytest_torchmem.reports.breakdowns import layer_table, top_rows
from pytest_torchmem.reports.wording import change_text
from pytest_torchmem.text.tables import note_lines, printable, table, wrap
from pytest_torchmem.text.units import FLOPS

_ROWS = 6


def describe(failures: Sequence[tuple[Comparison, Sequence[Finding]]], command: str) -> str:
    paragraphs: list[list[str]] = []
    for comparison, findings in failures:
        shown: list[list[list[str]]] = []
        headline: list[str] = []
        for finding in findings:
            if is_flop_part(finding, findings):
                if finding.ratio:
                    headline.append(f"  {_headline(finding, comparison)}")
                continue
            headline = [_headline(finding, comparison)]
            breakdown = [lines for lines in _breakdown_lines(finding, comparison) if lines]
            # Often one tensor moves several figures; its breakdown is shown once.
            if breakdown and breakdown in shown:
                headline.append("  from the same layers and lines")
                breakdown = []
            shown.append(breakdown)
            paragraphs += [headline, *map(_indented, breakdown)]
        paragraphs += map(_indented, _edits_and_notes(comparison))
    statuses = {finding.status for _, findings in failures for finding in findings}
    advice = []
    if Status.IMPROVED in statuses:
        paragraphs.append(["--torchmem-strict requires an improvement to be recorded."])
    if Status.OVER_BUDGET in statuses:
        advice.append("If this is intended, raise the limit in @pytest.mark.memory_budget.")
    if statuses != {Status.OVER_BUDGET}:
        advice.append(f"{'Then accept it' if advice else 'If this is intended'}: {command}")
    return "\n\n".join("\n".join(lines) for lines in [*paragraphs, advice] if lines)


def describe_unenforced(budget: Budget) -> str:
    if budget.at is not None:
        return (
            f"{budget.figure} has a budget at n={budget.at:,}, but no measure_scaling of this test "
            "has a curve of it."
        )
    return _with_reason(budget.figure, "has a budget, but no measurement of this test has it.")


def describe_unmeasured(reason: str, command: str) -> str:
    return (
        f"this test has a baseline, but can no longer be measured: {reason}\n\n"
        f"If this is intended: {command}"
    )


def describe_note(note: Note) -> str:
    text = "\n".join(_indented(wrap(printable(note), 76)))
    return (
        f"the note {note.code} is set to be an error:\n\n{text}\n\n"
        f"To allow it, add --torchmem-notes=default:{note.code}"
    )


def _with_reason(figure: str, problem: str) -> str:
    return f"{figure} {problem} {FIGURES[figure].if_absent}".rstrip()


def _headline(finding: Finding, comparison: Comparison) -> str:
    name, device = comparison.measurement.name, device_kind(comparison.measurement)
    figure, unit = finding.figure, unit_of(finding.figure)
    if finding.status is Status.MISSING:
        return (
            f"no baseline for {name!r} on {device}, though the project has others. "
            "Is the test or the measurement new, or renamed?"
        )
    where = "" if name == "step" else f" in {name!r}"
    if finding.status is Status.NEW:
        what = f"{figure}{where}" if comparison.baseline else f"{name!r} on {device}"
        return f"no baseline for {what}, which --torchmem-strict requires."
    if finding.expected is None or finding.now is None:
        return _with_reason(figure, f"has a baseline{where}, but is no longer measured.")
    expected, now = unit.format_pair(finding.expected, finding.now)
    if is_predicted(device):
        where += f", as predicted for {device.partition(':')[2]}"
    if finding.status is Status.OVER_BUDGET:
        return f"{figure} over budget{where}: {now} > {expected} ({change_text(finding)})"
    return (
        f"{figure} {finding.status.name.lower()}{where}: {expected} -> {now} "
        f"({change_text(finding)}, tolerance {finding.tolerance})"
    )


def _breakdown_lines(finding: Finding, comparison: Comparison) -> list[list[str]]:
    """The layers and lines behind a finding."""
    figure, unit = finding.figure, unit_of(finding.figure)
    figure = FIGURES[figure].explained_by or figure
    if finding.status is Status.OVER_BUDGET:
        if figure == "total":
            amounts = comparison.entry.figures
            rows = [(f, unit.format(amounts[f])) for f in parts_of(figure) if f in amounts]
            return [table(rows, "<>")]
        if figure not in comparison.measurement.sources:
            return []
        baseline = None
    elif finding.status is not Status.REGRESSED or figure not in PER_LAYER:
        return []
    else:
        baseline = comparison.baseline
    grown = [one for one in layer_shares(figure, baseline, comparison.entry) if one.change > 0]
    edited = edits_between(baseline, comparison.entry).changed if baseline else {}
    sources = sources_behind(comparison.measurement.sources.get(figure, ()), grown, edited)
    top = top_rows(sources, _ROWS, lambda source: source.amount)
    title = f"largest {'operators' if unit is FLOPS else 'tensors'} behind it"
    layers = _layer_lines(figure, grown, compared=bool(baseline))
    return [layers, [title, *source_lines(top, unit)] if top else []]


def _layer_lines(figure: str, shares: list[LayerShare], *, compared: bool) -> list[str]:
    if all(share.layer is None for share in shares) and not (shares and compared):
        return []
    cells = layer_table(figure, Breakdown(shares, 0, [], 0), _ROWS, compared=compared)
    lines = table(cells.rows, cells.align, cells.headers)
    if rest := shares[len(cells.rows) :]:
        amount, unit = sum(share.change for share in rest), unit_of(figure)
        total = unit.format_change(amount) if compared else unit.format(amount)
        lines.append(f"and {len(rest)} more, {total} in all")
    return lines


def _edits_and_notes(comparison: Comparison) -> list[list[str]]:
    """What holds for all of a measurement's findings."""
    edits = []
    if comparison.baseline is not None:
        for verb, lines in edits_between(comparison.baseline, comparison.entry).sentences().items():
            edits += [printable(line) for line in lines[:_ROWS]]
            if len(lines) > _ROWS:
                edits.append(f"and {len(lines) - _ROWS} more {verb}")
    return [edits, note_lines(comparison.notes)]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
