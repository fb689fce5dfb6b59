"""Reads how each test ended from its reports, as unittest and subtests fail without raising."""

from collections import defaultdict
from dataclasses import dataclass

import pytest

from pytest_torchmem.checks.results import ItemResult
from pytest_torchmem.multiprocess.serialization import decode
from pytest_torchmem.plugin.detection import REPORT_ATTRIBUTE


@dataclass
class _Attempt:
    """One run of a test. A plugin may run it several times."""

    result: ItemResult | None = None
    failed: bool = False
    skipped_in_part: bool = False
    finished: bool = False


class ResultCollector:
    """Reads the reports of all phases and attempts, and keeps one result for each test."""

    def __init__(self) -> None:
        self._running: dict[tuple[object, str], _Attempt] = defaultdict(_Attempt)
        self._ended: list[_Attempt] = []

    def add(self, report: pytest.TestReport) -> None:
        # With --dist each, several workers run the same test at once.
        key = getattr(report, "worker_id", None), report.nodeid
        # No reset at setup: rerunfailures holds that report back until after the subtests' own.
        attempt = self._running[key]
        if hasattr(report, REPORT_ATTRIBUTE):
            attempt.result = decode(getattr(report, REPORT_ATTRIBUTE), ItemResult)
            # Our own failure, which an xfail marker has swallowed.
            attempt.failed |= report.skipped
        attempt.failed |= report.failed
        attempt.skipped_in_part |= report.skipped
        if not (report.passed or report.failed or report.skipped):
            del self._running[key]  # It will be run again.
        elif report.when == "teardown":
            attempt.finished = True
            if self._running.pop(key).result:
                self._ended.append(attempt)

    def results(self) -> list[ItemResult]:
        """One for each test, in an order that does not depend on how they were run."""
        by_test: dict[tuple[str, str], list[ItemResult]] = defaultdict(list)
        for attempt in (*self._ended, *self._running.values()):
            if result := attempt.result:
                result.passed = attempt.finished and not attempt.failed
                result.complete = result.passed and not attempt.skipped_in_part
                others = by_test[result.file, result.test]
                # A test whose worker crashed may have been run again.
                if attempt.finished or not others:
                    others.append(result)
        return [min(by_test[test], key=_worst_first) for test in sorted(by_test)]


def _worst_first(result: ItemResult) -> tuple[object, ...]:
    orders = sorted(measured.findings[0].order for measured in result.measurements)
    return result.passed, result.complete, len(result.unused_entries), orders
