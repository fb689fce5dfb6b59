"""The message of a failed test: why a figure moved, by how much, where, and what to do next."""

from collections.abc import Iterable, Sequence

from pytest_torchmem.baselines.entries import device_kind, is_predicted
from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.checks.comparison import Comparison, Finding, Status, is_flop_part
from pytest_torchmem.checks.explanation import explain
from pytest_torchmem.checks.report_details import advice_for
from pytest_torchmem.figures import FIGURES, unit_of
from pytest_torchmem.measurement import advice_lines, curves_of
from pytest_torchmem.notes import Note
from pytest_torchmem.reports.failure_tables import tables_for
from pytest_torchmem.reports.wording import change_text
from pytest_torchmem.text.tables import note_lines, printable, wrap

_USUAL_LINES = 20
_AROUND_ROWS = 7
"""Two tables' titles, "and 3 more" and the blank lines, and the user's own line."""
_FEWEST_ROWS, _MOST_ROWS, _VERBOSE_ROWS = 2, 4, 20
_FAR = 100  # Times the largest size that was measured.
_WIDTH = 96


def describe(
    failures: Sequence[tuple[Comparison, Sequence[Finding]]], command: str, *, verbose: bool = False
) -> str:
    paragraphs: list[list[str]] = []
    told: set[str] = set()
    for comparison, findings in failures:
        paragraphs += _paragraphs(comparison, findings, told, verbose=verbose)
    statuses = {finding.status for _, findings in failures for finding in findings}
    closing = []
    if Status.IMPROVED in statuses:
        paragraphs.append(["--torchmem-strict requires an improvement to be recorded."])
    if Status.OVER_BUDGET in statuses:
        closing.append("If this is intended, raise the limit in @pytest.mark.memory_budget.")
    if statuses != {Status.OVER_BUDGET}:
        closing.append(f"{'Then accept it' if closing else 'If this is intended'}: {command}")
    return "\n\n".join("\n".join(lines) for lines in [*paragraphs, closing] if lines)


def _paragraphs(
    comparison: Comparison, findings: Sequence[Finding], told: set[str], *, verbose: bool
) -> list[list[str]]:
    """``told`` has the causes that the test's other measurements, such as other ranks, gave."""
    causes = explain(comparison)
    is_repeat = bool(causes.main) and told.issuperset(causes.main) and not verbose
    opening = [] if is_repeat else list(map(printable, causes.main))
    told.update(causes.main)
    headlines = _headlines(comparison, findings, verbose=verbose)
    if is_repeat:
        return [headlines, _indented(note_lines(comparison.notes))]
    others = [f"also: {printable(text)}" for text in causes.others[: None if verbose else 1]]
    if more := len(causes.others) - len(others):
        others[-1] += f" (and {more} more; -v shows all)"
    advice = list(map(printable, advice_lines(advice_for(comparison), _WIDTH)))
    after = [advice, others, note_lines(comparison.notes)]
    taken = sum(len(lines) + 1 for lines in (opening, headlines, *after) if lines) + 1
    room = (_USUAL_LINES - taken - _AROUND_ROWS) // 2
    rows = _VERBOSE_ROWS if verbose else max(_FEWEST_ROWS, min(_MOST_ROWS, room))
    tables = tables_for(comparison, findings, rows, verbose=verbose)
    return [opening, headlines, *map(_indented, (*tables, *after))]


def _headlines(comparison: Comparison, findings: Sequence[Finding], *, verbose: bool) -> list[str]:
    lines = []
    degrees = [one for one in findings if one.of_degree and one.status is Status.REGRESSED]
    for finding in findings:
        if not is_flop_part(finding, findings):
            if verbose or finding not in degrees[3:]:
                lines.append(printable(_headline(finding, comparison)))
        elif verbose and finding.ratio:
            lines.append(f"  {_headline(finding, comparison)}")
    return lines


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
        if finding.is_conflict:
            return (
                f"two merged branches changed the baseline of {name!r} on {device} differently, "
                "so it must be recorded again."
            )
        return (
            f"no baseline for {name!r} on {device}, though the project has others. "
            "Is the test or the measurement new, or renamed?"
        )
    where = "" if name == "step" else f" in {name!r}"
    subject = f"the degree of {figure}" if finding.of_degree else figure
    if finding.status is Status.NEW:
        what = f"{subject}{where}" if comparison.baseline else f"{name!r} on {device}"
        return f"no baseline for {what}, which --torchmem-strict requires."
    if finding.expected is None or finding.now is None:
        lost = f"has a baseline{where}, but is no longer measured."
        if finding.of_degree:
            return f"{subject} {lost} Only measure_scaling gives it."
        return _with_reason(figure, lost)
    expected, now = unit.format_pair(finding.expected, finding.now)
    if is_predicted(device):
        where += f", as predicted for {device.partition(':')[2]}"
    verb, curve = finding.status.name.lower(), curves_of(comparison.measurement).get(figure)
    about = "" if curve is None or curve.is_exact else "about "
    if finding.of_degree:
        text = f"{figure} {verb}{where}: degree {finding.expected} -> {finding.now} in n"
        far = _FAR * curve.measured[-1][0] if curve else 0
        return f"{text} ({about}{unit.format(curve.at(far))} at n={far:,})" if curve else text
    if finding.status is Status.OVER_BUDGET:
        if finding.at is not None:
            where, now = f" at n={finding.at:,}{where}", about + now
        return f"{figure} over budget{where}: {now} > {expected} ({change_text(finding)})"
    change = f"{change_text(finding)}, tolerance {finding.tolerance}"
    return f"{figure} {verb}{where}: {expected} -> {now} ({change})"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
