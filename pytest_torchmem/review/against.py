"""What ``--torchmem-against`` shows. None of it decides whether a test passes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_torchmem.checks.comparison import (
    Comparison,
    Finding,
    Status,
    compare,
    moved_figures,
    overall,
    worst_first,
)
from pytest_torchmem.checks.environments import environment_notes
from pytest_torchmem.checks.first_calls import allowance
from pytest_torchmem.checks.results import MeasurementResult
from pytest_torchmem.checks.tolerances import Tolerances
from pytest_torchmem.git.repository import Revision
from pytest_torchmem.review.moves import find_moves, only_in
from pytest_torchmem.review.snapshots import Place, reading, working_tree
from pytest_torchmem.text.tables import printable


class BesideRevision(NamedTuple):
    """One measurement, as the summary and the reports show it."""

    shown: MeasurementResult
    causes: list[str]
    own_findings: list[Finding]
    """Against the working tree's baseline, which decides its test."""
    is_own: bool
    """That baseline is the one shown, as when the revision's would hide a failure."""


class GoneEntry(NamedTuple):
    """The revision has it, and the working tree does not."""

    test_id: str
    place: Place
    figures: dict[str, int]


class RevisionResults(NamedTuple):
    """What a whole run has found."""

    revision: Revision
    beside: Mapping[Place, BesideRevision]
    gone: list[GoneEntry]
    notes: list[str]

    @property
    def sentence(self) -> str:
        return f"Compared with the baselines of {printable(str(self.revision))}."

    def of(self, measured: MeasurementResult) -> BesideRevision:
        own = BesideRevision(measured, [], measured.findings, is_own=True)
        return self.beside.get(Place(measured.file, measured.key), own)


class RevisionBaselines:
    """Read whole at the start, since a test may mock what it takes to run git."""

    def __init__(self, name: str, root: Path, directory: Path, commit: str | None = None) -> None:
        """With a ``commit``, another process has resolved the name already."""
        with reading(root, directory) as reader:
            self.revision = Revision(name, commit) if commit else reader.repository.resolve(name)
            self._then, folder = reader.find(self.revision.commit)
        self._directory, now = directory, working_tree(directory)
        self._moves = find_moves(self._then, now)
        self._notes = [
            f"cannot read {file} in {self.revision}: {reason}"
            for file, reason in self._then.problems(now).items()
        ]
        if not self._then:
            self._notes.append(f"{self.revision} has no baselines in {folder or '.'}")
        elif folder != reader.folder:
            self._notes.append(f"{self.revision} has its baselines in {folder}")

    def compare(
        self, place: Place, own: Comparison, tolerances: Sequence[Tolerances]
    ) -> Comparison:
        """``own`` again, with the revision's entry in place of the working tree's."""
        measurement, entry, place = own.measurement, own.entry, self._moves.get(place, place)
        over = [one for one in own.findings if one.status is Status.OVER_BUDGET]
        if place not in self._then:
            is_new = not (
                self._then.hides(place.file) or (own.made_first_call and not own.baseline)
            )
            found = overall(Status.NEW if is_new else Status.UNCOMPARED, entry)
            return Comparison(measurement, entry, None, [*over, found], measurement.notes)
        baseline, device = self._then[place], place.key.device
        findings, extra = compare(baseline, entry, tolerances), None
        if any(one.status in (Status.REGRESSED, Status.NEW) for one in findings):
            # Only those that the revision knew: a cache that this branch adds is a change.
            known = [
                call
                for other in self._then.places()
                if other.key.device == device and (call := self._then[other].first_call)
            ]
            if extra := allowance(known, measurement, baseline):
                findings = compare(baseline, entry, tolerances, extra)
        others = environment_notes(baseline, entry, device, moved_figures(findings))
        findings, notes = worst_first([*over, *findings]), (*measurement.notes, *others)
        return Comparison(measurement, entry, baseline, findings, notes, bool(extra))

    def results(self, beside: Mapping[Place, BesideRevision]) -> RevisionResults:
        """Call it once the run has written its baselines."""
        now = working_tree(self._directory)
        moved = {source for place, source in self._moves.items() if place in now}
        gone = [
            GoneEntry(self._then.test_id(place), place, self._then[place].figures)
            for place in sorted(set(only_in(self._then, now)) - moved)
        ]
        return RevisionResults(self.revision, beside, gone, self._notes)


def hides_failure(beside: Comparison, own: Comparison, *, strict: bool) -> bool:
    """Whether the test fails its own baseline, and would look fine beside the revision's."""
    theirs, ours = (
        {one.status for one in c.findings} - {Status.OVER_BUDGET} for c in (beside, own)
    )
    fails = any(status.fails(strict=strict) for status in ours)
    return fails and not any(status.is_bad for status in theirs)
