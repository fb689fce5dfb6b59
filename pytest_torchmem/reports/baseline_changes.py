"""The end of the summary: what went unmeasured, and what became of the baselines."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pytest_torchmem.baselines.pruning import UnusedEntry
from pytest_torchmem.checks.comparison import Status
from pytest_torchmem.checks.results import ItemResult, MeasurementResult
from pytest_torchmem.reports.summary import Style, TerminalLine
from pytest_torchmem.reports.wording import label_of
from pytest_torchmem.text.tables import printable, shorten

_LISTED = 10


@dataclass
class BaselineChanges:
    """What the run was asked to do with the baselines, and what it wrote, deleted and kept."""

    directory: str
    update: bool
    prune: bool
    strict: bool
    written: int = 0
    not_saved: int = 0
    stale: list[UnusedEntry] = field(default_factory=list)
    deleted: list[UnusedEntry] = field(default_factory=list)
    kept: list[UnusedEntry] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Each of them fails the run."""


def unmeasured_lines(
    results: Iterable[ItemResult], width: int, *, verbose: bool
) -> list[TerminalLine]:
    tests = defaultdict(list)
    for result in results:
        if result.unmeasured:
            tests[result.unmeasured].append(result.test_id)
    return [
        line
        for reason, names in sorted(tests.items())
        for line in _list(f"{len(names)} not measured: {reason}", "yellow", names, width, verbose)
    ]


def baseline_lines(
    changes: BaselineChanges,
    measurements: Sequence[MeasurementResult],
    width: int,
    *,
    verbose: bool,
) -> list[TerminalLine]:
    lines = []

    def add(title: str, style: Style, unused_entries: Sequence[UnusedEntry] = ()) -> None:
        lines.extend(_list(title, style, list(map(_label, unused_entries)), width, verbose))

    statuses = {finding.status for measured in measurements for finding in measured.findings}
    if changes.update:
        add(f"wrote {_baselines(changes.written)} to {changes.directory}", "bold")
        if changes.not_saved:
            add(f"left out {changes.not_saved}: only a test that passes is saved", "yellow")
    elif Status.NEW in statuses:
        add(
            f"new figures are not gated until --torchmem-update adds them to {changes.directory}",
            None,
        )
    elif Status.IMPROVED in statuses:
        add("--torchmem-update locks the improvements in", None)

    if changes.prune:
        add(f"deleted {_baselines(len(changes.deleted), 'stale ')}", "bold", changes.deleted)
        for keep_reason in sorted({unused.keep_reason for unused in changes.kept}):
            kept = [unused for unused in changes.kept if unused.keep_reason == keep_reason]
            add(f"kept {len(kept)} not seen in this run: {keep_reason}", "yellow", kept)
    elif changes.stale:
        title = f"{_baselines(len(changes.stale), 'stale ')}, which --torchmem-prune deletes"
        add(title, "red" if changes.strict else "yellow", changes.stale)
    return [
        *lines,
        *(TerminalLine(f"ERROR: {printable(error)}", "red") for error in changes.errors),
    ]


def _baselines(count: int, kind: str = "") -> str:
    return f"{count} {kind}baseline{'' if count == 1 else 's'}"


def _label(unused: UnusedEntry) -> str:
    test, name, device = unused.key
    return f"{unused.file}: {label_of(test, name)} on {device}"


def _list(
    title: str, style: Style, names: Sequence[str], width: int, verbose: bool
) -> list[TerminalLine]:
    wrapped = textwrap.wrap(title, width, break_on_hyphens=False, break_long_words=False)
    shown = [printable(name) for name in names[: None if verbose else _LISTED]]
    if not verbose:
        shown = [shorten(name, width - 2) for name in shown]
    if len(shown) < len(names):
        shown.append(f"and {len(names) - len(shown)} more; -v shows all")
    return [
        *(TerminalLine(text, style) for text in wrapped),
        *(TerminalLine(f"  {name}") for name in shown),
    ]
