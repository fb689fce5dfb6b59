"""What a report says, whatever its format."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchmem.baselines.entries import is_predicted
from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.checks.report_details import ReportDetails
from pytest_torchmem.checks.results import ItemResult
from pytest_torchmem.reports.baseline_changes import (
    BaselineChanges,
    baseline_lines,
    unmeasured_lines,
)
from pytest_torchmem.reports.wording import label_of, status_counts


class ReportItem(NamedTuple):
    """One measurement in a report."""

    test: str
    name: str
    device: str
    passed: bool
    """Whether its test did."""
    findings: list[Finding]
    details: ReportDetails

    @property
    def status(self) -> Status:
        return self.findings[0].status

    @property
    def predicted(self) -> bool:
        return is_predicted(self.device)

    @property
    def label(self) -> str:
        return label_of(self.test, self.name)


class Report(NamedTuple):
    """All that the Markdown, JSON and HTML reports are rendered from."""

    records: list[ReportItem]
    """Worst first."""
    passed: bool
    failed_tests: int
    unmeasured: dict[str, str]
    """For each test that ``--torchmem-all`` passed over, why."""
    changes: BaselineChanges
    closing_lines: list[str]
    """``unmeasured`` and ``changes``, in the words of the terminal's summary."""

    @property
    def counts_text(self) -> str:
        return status_counts(record.status for record in self.records)

    @property
    def warning(self) -> str:
        """A report of a failed run must not look like good news."""
        failed = {record.test for record in self.records if not record.passed}
        if (others := self.failed_tests - len(failed)) > 0:
            tests = "1 failed test is" if others == 1 else f"{others} failed tests are"
            return f"{tests} not listed, having no checked measurement. See pytest's output."
        if not self.passed and not any(record.status.is_bad for record in self.records):
            return "The run failed or was cut short, with no regression found. See pytest's output."
        return ""

    @property
    def advice(self) -> str:
        """What to do about a change that is intended."""
        statuses = {finding.status for record in self.records for finding in record.findings}
        found = {status for status in statuses if status.fails(strict=self.changes.strict)}
        steps = []
        if Status.OVER_BUDGET in found:
            steps.append("raise the limit in the test's memory_budget marker")
        if found - {Status.OVER_BUDGET} and not self.changes.update:
            # A plain update would miss what --torchmem-all or another option decided.
            steps.append("repeat this run with --torchmem-update and commit the baselines")
        return f"If a change is intended, {', then '.join(steps)}." if steps else ""


def build_report(
    results: Sequence[tuple[ItemResult, bool]],
    changes: BaselineChanges,
    *,
    passed: bool,
    failed_tests: int,
) -> Report:
    """Each result comes with whether its test passed."""
    records, measurements, unmeasured = [], [], {}
    for result, test_passed in results:
        test = result.test_id
        if result.unmeasured:
            unmeasured[test] = result.unmeasured
        for measured in result.measurements:
            assert measured.details is not None
            _, name, device = measured.key
            records.append(
                ReportItem(test, name, device, test_passed, measured.findings, measured.details)
            )
            measurements.append(measured)
    records.sort(key=lambda record: (record.findings[0].order, record.test, record.name))
    lines = [
        *baseline_lines(changes, measurements, sys.maxsize, verbose=True),
        *unmeasured_lines((result for result, _ in results), sys.maxsize, verbose=True),
    ]
    # Errors lead, so that they are the last to be cut.
    closing_lines = sorted(
        (line.text for line in lines), key=lambda text: not text.startswith("ERROR")
    )
    return Report(records, passed, failed_tests, unmeasured, changes, closing_lines)
