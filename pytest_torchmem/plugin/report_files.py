"""Writes the files of ``--torchmem-report``. Only a run that asks for one imports this."""

from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_torchmem.multiprocess.ranks import launched_rank
from pytest_torchmem.plugin.session import SessionPlugin, fail_run
from pytest_torchmem.reports.contents import Report
from pytest_torchmem.reports.files import cannot_write, shown, try_writing, write_report


class ReportFilesPlugin:
    """Checks at the start that each path can be written, and writes them all at the end."""

    def __init__(self, paths: Sequence[Path], session: SessionPlugin) -> None:
        if (rank := launched_rank()) and rank.number:
            paths = [path.with_stem(f"{path.stem}-rank{rank.number}") for path in paths]
        for path in paths:
            try:
                try_writing(path)
            except OSError as error:
                raise pytest.UsageError(_cannot_write(path, error)) from None
        self._paths, self._session = paths, session
        self._failed: set[str] = set()
        self._written: list[Path] = []
        self._errors: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            self._failed.add(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    # Last, since the session's changes to the baselines belong in the report.
    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (changes := self._session.changes) is None:
            return
        passed = session.exitstatus == pytest.ExitCode.OK
        results, against, mended = (
            self._session.results,
            self._session.against,
            self._session.mended,
        )
        report = Report(results, changes, passed, len(self._failed), against, mended)
        for path in self._paths:
            try:
                write_report(path, report)
            except OSError as error:
                self._errors.append(_cannot_write(path, error))
            else:
                self._written.append(path)
        fail_run(session, self._errors)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for path in self._written:
            terminalreporter.write_line(f"wrote a report to {shown(path)}")
        for error in self._errors:
            terminalreporter.write_line(f"ERROR: {error}", red=True)


def _cannot_write(path: Path, error: OSError) -> str:
    return f"--torchmem-report: {cannot_write(path, error)}"
