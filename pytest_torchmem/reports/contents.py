"""What a report says, whatever its format."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pytest_torchmem.baselines.entries import EntryKey, is_predicted
from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.checks.report_details import ReportDetails
from pytest_torchmem.checks.results import BaselineChanges, ItemResult
from pytest_torchmem.checks.variation import Variation
from pytest_torchmem.reports.summary import Summary
from pytest_torchmem.reports.wording import label_of, status_counts

if TYPE_CHECKING:
    from pytest_torchmem.review.against import RevisionResults


class ReportRecord(NamedTuple):
    """One measurement in a report."""

    test: str
    name: str
    device: str
    passed: bool
    """Whether its test passed."""
    findings: list[Finding]
    details: ReportDetails
    variation: Variation | None = None
    own_findings: list[Finding] | None = None
    """If ``findings`` are against a revision: those against the working tree, which decide."""

    @property
    def accepted(self) -> bool:
        """It is worse than at the revision, and its test passes."""
        return self.own_findings is not None and self.passed and self.status.is_bad

    @property
    def fails_unseen(self) -> bool:
        """Its test did not pass, which its status does not tell."""
        return not self.passed and (self.own_findings is not None or not self.status.is_bad)

    @property
    def status(self) -> Status:
        return self.findings[0].status

    @property
    def predicted(self) -> bool:
        return is_predicted(self.device)

    @property
    def label(self) -> str:
        return label_of(self.test, self.name)


class Report:
    """All that the Markdown, JSON and HTML reports are rendered from."""

    headline = ""
    """For ``torchmem run``: the verdicts. It holds no text of the user's."""
    runs: Sequence[Mapping[str, object]] = ()
    """For ``torchmem run``: the verdicts, for the JSON report."""
    compared_with = ""
    """Under ``--torchmem-against``, a sentence that names the revision. It holds users' text."""

    def __init__(
        self,
        results: Sequence[ItemResult],
        changes: BaselineChanges,
        passed: bool,
        failures: int,
        against: "RevisionResults | None" = None,
        mended: Mapping[str, Sequence[EntryKey]] | None = None,
    ) -> None:
        self.changes, self.passed, self.failed_tests = changes, passed, failures
        self.against, self.compared_with = against, against.sentence if against else ""
        self.unmeasured = {one.test_id: one.unmeasured for one in results if one.unmeasured}
        self.records = [record for result in results for record in _records_of(result, against)]
        self.records.sort(key=lambda record: (record.findings[0].order, record.test, record.name))
        if against:
            # What was accepted must not push a failure out of a report that is cut.
            self.records.sort(key=lambda record: (record.status, record.passed))
        self.counts_text = status_counts(record.status for record in self.records)
        summary = Summary(results, sys.maxsize, verbose=True, against=against)
        summary.add_revision()
        summary.add_mended(mended or {})
        summary.add_baseline_changes(changes)
        summary.add_variation()
        summary.add_unmeasured()
        self.closing_lines = [text for text, _ in summary.lines]
        # Errors lead, so that they are the last to be cut.
        self.closing_lines.sort(key=lambda text: not text.startswith("ERROR"))

    @property
    def warning(self) -> str:
        """A report of a failed run must not look like good news."""
        failed = {record.test for record in self.records if not record.passed}
        if (others := self.failed_tests - len(failed)) > 0:
            tests = "1 failed test is" if others == 1 else f"{others} failed tests are"
            return f"{tests} not listed, having no checked measurement. See pytest's output."
        if self.against and failed:
            # Beside a revision, a status does not tell a failure from a change that was accepted.
            return f"{len(failed)} of these tests did not pass. See pytest's output."
        if not self.passed and not any(r.status.is_bad and not r.accepted for r in self.records):
            return "The run failed or was cut short, with no regression found. See pytest's output."
        return ""

    @property
    def advice(self) -> str:
        """What to do about a change that is intended."""
        statuses = {f.status for one in self.records for f in one.own_findings or one.findings}
        found = {status for status in statuses if status.fails(strict=self.changes.strict)}
        steps = []
        if Status.OVER_BUDGET in found:
            steps.append("raise the limit in the test's memory_budget marker")
        if found - {Status.OVER_BUDGET} and not self.changes.update:
            # A plain update would miss what --torchmem-all or another option decided.
            steps.append("repeat this run with --torchmem-update and commit the baselines")
        return f"If a change is intended, {', then '.join(steps)}." if steps else ""


def _records_of(result: ItemResult, against: "RevisionResults | None") -> Iterator[ReportRecord]:
    for own in result.measurements:
        beside = against.of(own) if against else None
        one, decisive = (
            (beside.shown, own.findings) if beside and not beside.is_own else (own, None)
        )
        assert one.details is not None
        _, name, device = one.key
        shown = one.findings, one.details, one.variation
        yield ReportRecord(result.test_id, name, device, result.passed, *shown, decisive)
