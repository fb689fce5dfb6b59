"""The words that the summary, failures and reports have in common."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.figures import unit_of
from pytest_torchmem.notes import Note, with_code

STATUS_WORDS = {
    Status.OVER_BUDGET: "over budget",
    Status.REGRESSED: "regressed",
    Status.LOST: "lost a figure",
    Status.MISSING: "without a baseline",
    Status.IMPROVED: "improved",
    Status.NEW: "new",
    Status.UNCHANGED: "unchanged",
    Status.UNCOMPARED: "not compared",
}
_INSTEAD_OF_CHANGE = {
    Status.OVER_BUDGET: "over",
    Status.LOST: "lost",
    Status.MISSING: "missing",
    Status.NEW: "new",
}


def label_of(test: str, measurement: str) -> str:
    return test if measurement == "step" else f"{test} {measurement}"


def status_counts(statuses: Iterable[Status]) -> str:
    counts = [f"{count} {STATUS_WORDS[status]}" for status, count in Counter(statuses).items()]
    return ", ".join(counts) or "no measurement was checked"


def labels_by_note(labelled: Iterable[tuple[str, Iterable[Note]]]) -> dict[str, list[str]]:
    """Each note's text once, with the labels of the measurements that have it."""
    labels = defaultdict(list)
    for label, notes in labelled:
        for note in notes:
            labels[with_code(note)].append(label)
    return labels


def cells_of(finding: Finding) -> list[str]:
    show = "n^{}".format if finding.of_degree else unit_of(finding.figure).format
    expected, now = ("-" if n is None else show(n) for n in (finding.expected, finding.now))
    if finding.is_estimate:
        now = f"~{now}"
    if finding.status is Status.OVER_BUDGET:
        expected = f"max {expected}"
    change = _INSTEAD_OF_CHANGE.get(finding.status) or change_text(finding)
    return [subject_of(finding), expected, now, "conflict" if finding.is_conflict else change]


def subject_of(finding: Finding) -> str:
    if finding.of_degree:
        return f"{finding.figure} degree"
    return finding.figure if finding.at is None else f"{finding.figure} at n={finding.at:,}"


def change_text(finding: Finding) -> str:
    """A percentage where that says something, otherwise the amount."""
    if finding.expected is None or finding.now is None:
        return ""
    if finding.of_degree:
        return f"{finding.now - finding.expected:+}"
    ratio = finding.ratio
    if not ratio:
        return "0%"
    if math.isinf(ratio) or not 0.0005 <= abs(ratio) < 100:
        return unit_of(finding.figure).format_change(finding.now - finding.expected)
    return f"{ratio:+.1%}" if abs(ratio) < 10 else f"{ratio:+.0%}"
