"""``--torchmem-repeat``: runs each measured test several times, and reports it once.

All runs but the last are made here, unreported. The last is left to pytest, or to a plugin that
reruns tests, and its check gets the measurements of them all.
"""

import copy
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest
from _pytest.runner import call_and_report

from pytest_torchmem.measurement import Measurement
from pytest_torchmem.plugin.detection import uses_torchmem


@dataclass
class RepeatedRuns:
    """The runs that one test has had so far."""

    number: int = 1
    """Of the run in progress."""
    is_last: bool = False
    passed: list[Sequence[Measurement]] = field(default_factory=list)
    """What each earlier run that passed has measured."""
    held: Sequence[Measurement] | None = None
    """What the run in progress has measured, if its check is put off."""
    was_checked: bool = False
    failed_subtest: bool = False
    failed_teardown: pytest.TestReport | None = None

    def puts_off(self, measurements: Sequence[Measurement]) -> bool:
        """Whether another run follows. A test whose first run measures nothing has only that."""
        self.held = measurements if not self.is_last and (measurements or self.passed) else None
        self.was_checked = self.held is None
        return not self.was_checked


RUNS = pytest.StashKey[RepeatedRuns]()


class RepeatPlugin:
    """Gives each run new function-scoped fixtures and a new instance of the test's class."""

    def __init__(self, count: int, *, measure_all: bool) -> None:
        self._count, self._measure_all = count, measure_all
        self._runs = RepeatedRuns()

    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        is_measured = self._measure_all or uses_torchmem(item)
        if not is_measured or item.config.getoption("setuponly", False):
            return None
        runs = self._runs = item.stash[RUNS] = RepeatedRuns()
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        has_ended = False
        while runs.number < self._count and not (has_ended or runs.failed_teardown):
            has_ended = self._run(item, nextitem, runs)
            runs.number += 1
        runs.is_last = True
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return has_ended or None

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
    def pytest_forget_runs(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if RUNS in item.stash:
                del item.stash[RUNS]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A subtest is reported at once, and its test goes on as if it had passed."""
        self._runs.failed_subtest |= report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if runs := item.stash.get(RUNS, None):
            if report.when == "teardown" and report.passed and runs.failed_teardown:
                report.outcome, report.longrepr = "failed", runs.failed_teardown.longrepr
            elif report.failed and runs.passed and not runs.was_checked:
                self._name_the_run(report, runs)
        return report

    def _name_the_run(self, report: pytest.TestReport, runs: RepeatedRuns) -> None:
        if add := getattr(report.longrepr, "addsection", None):
            text = (
                f"This was run {runs.number} of {self._count}, and an earlier one passed. If the "
                "test cannot run twice in one process, record it without --torchmem-repeat."
            )
            add("torchmem", text)

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None, runs: RepeatedRuns) -> bool:
        """One run. If it decides the test's outcome, it is reported, and the result is true."""
        runs.held, runs.failed_subtest = None, False
        properties = len(item.user_properties)
        _renew_request(item)
        reports = [call_and_report(item, "setup", log=False)]
        if reports[0].passed:
            reports.append(call_and_report(item, "call", log=False))
        last, will_be_rerun = reports[-1], _reruns_failures(item)
        goes_on = will_be_rerun if last.failed else last.passed and runs.held is not None
        if runs.failed_subtest or not goes_on:
            for report in reports:
                item.ihook.pytest_runtest_logreport(report=report)
            stops = item.session.shouldfail or item.session.shouldstop
            call_and_report(item, "teardown", nextitem=None if stops else nextitem)
            _release_fixtures(item)
            return True
        # pytest tears down what the next test does not share, which for a copy is the test itself.
        teardown = call_and_report(item, "teardown", log=False, nextitem=copy.copy(item))
        if teardown.failed and not will_be_rerun:
            runs.failed_teardown = teardown
        if last.passed and runs.held is not None:
            runs.passed.append(runs.held)
        _forget_run(item, properties)
        return False


def _reruns_failures(item: pytest.Item) -> bool:
    """With pytest-rerunfailures, a failed run is only left out, and the last one decides."""
    config = item.config
    if config.getoption("reruns", "absent") == "absent":
        return False
    counts = (config.getoption("reruns"), config.getoption("force_reruns", None))
    is_set = any(str(count or 0) != "0" for count in (*counts, config.getini("reruns")))
    return is_set or item.get_closest_marker("flaky") is not None


# pytest has no public way to run an item again. These do what its runtestprotocol and
# pytest-rerunfailures do.


def _renew_request(item: Any) -> None:
    if hasattr(item, "_request") and not item._request:
        item._initrequest()


def _release_fixtures(item: Any) -> None:
    if hasattr(item, "_request"):
        item._request, item.funcargs = False, None


def _forget_run(item: Any, properties: int) -> None:
    _release_fixtures(item)
    del item.user_properties[properties:]
    item._report_sections = []
    if vars(item).get("_instance") is not None:
        del item._instance
        item._obj = None
