"""The causes of one comparison's findings, with what only its measurement knows: holders."""

from pytest_torchmem.baselines.entries import line_key
from pytest_torchmem.checks.causes import KEPT, Causes, causes_of, is_mostly_kept
from pytest_torchmem.checks.comparison import Comparison, Finding, Status
from pytest_torchmem.checks.grown_lines import grown_sources
from pytest_torchmem.measurement import HeldTensors, caller_of, held_in
from pytest_torchmem.text.tables import place_of, quoted_line
from pytest_torchmem.text.units import BYTES


def explain(comparison: Comparison) -> Causes:
    findings, baseline = comparison.findings, comparison.baseline
    worse = [one for one in findings if one.status is Status.REGRESSED]
    better = [one for one in findings if one.status is Status.IMPROVED]
    holders = _holder_lines(comparison)
    if baseline is None or not (worse or better):
        return Causes(holders, [])
    moved = {one.figure for one in worse or better}
    causes = causes_of(baseline, comparison.entry, moved, comparison.measurement)
    if not holders:
        return causes
    is_over = any(one.status is Status.OVER_BUDGET for one in filter(keeps_too_much, findings))
    if not (is_over or is_mostly_kept(baseline, comparison.entry, moved)) and causes.main:
        return Causes(causes.main, [*causes.others, holders[0]])
    if causes.names_a_line:
        return Causes(holders, causes.others)
    # What was kept before is larger now, and the reason for that comes first.
    told = [causes.main[0], holders[0]] if causes.main else holders
    return Causes(told, [*causes.main[1:], *causes.others])


def keeps_too_much(finding: Finding) -> bool:
    is_worse = finding.status in (Status.OVER_BUDGET, Status.REGRESSED)
    return is_worse and finding.figure in KEPT and not finding.of_degree


def _holder_lines(comparison: Comparison) -> list[str]:
    """What holds the tensors, and where they were made."""
    measurement, baseline = comparison.measurement, comparison.baseline
    findings = sorted(filter(keeps_too_much, comparison.findings), key=lambda one: one.figure)
    if not findings or not (held := held_in(measurement)):
        return []
    figure, sources = findings[0].figure, measurement.sources[findings[0].figure]
    if baseline and any(one.status is Status.REGRESSED for one in findings):
        sources = tuple(
            s for s, _ in grown_sources(figure, measurement, baseline, comparison.entry)
        )
    for key in map(line_key, sources):
        if holder := next((one for one in held if line_key(one.source) == key), None):
            alike = (one for one in held if one.path == holder.path)
            return [_holds(holder, figure, sum(one.source.amount for one in alike)), _made(holder)]
    return []


def _holds(holder: HeldTensors, figure: str, amount: int) -> str:
    what = "what leaks" if figure == "leak" else BYTES.format(amount)
    graph = ", through its autograd graph" if holder.through_graph else ""
    stored = f"; stored at {quoted_line(*holder.stored_at)}" if holder.stored_at else ""
    return f"{holder.path} holds {what}{graph}{stored}"


def _made(holder: HeldTensors) -> str:
    source, caller = holder.source, caller_of(holder.source)
    if source.filename is None or source.lineno is None:
        return f"it was made by {source.operator}"
    if caller is None:
        return f"it was made by {source.operator} at {quoted_line(source.filename, source.lineno)}"
    place = place_of(source.filename, source.lineno)
    return f"it was made by {source.operator} at {place}, called from {quoted_line(*caller)}"
