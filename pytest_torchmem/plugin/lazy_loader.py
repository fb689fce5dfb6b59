"""Loads the plugin lazily, when a collected test has a torchmem marker or fixture."""

from collections.abc import Generator

import pytest

from pytest_torchmem.plugin.detection import (
    AGAINST_PLUGIN,
    REPORT_ATTRIBUTE,
    count_markers,
    uses_torchmem,
)
from pytest_torchmem.plugin.options import Options

_SESSION = "torchmem-session"
_TOO_LATE = (
    "a memory_budget or torchmem marker was added while the test ran, which is too late for it to "
    "apply. Add it in a fixture, or assert on the measurement."
)


def register_markers(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memory_budget(peak, **limits): fail if a figure of a measurement is over its limit, "
        "as in memory_budget(peak='64 MiB', flops='1.5 GFLOP').",
    )
    config.addinivalue_line(
        "markers",
        "torchmem(tolerance=None, baseline=True): measure this test, and set how it is compared "
        "with its baseline.",
    )


class LazyLoader:
    """The only hooks that run in a session which does not use torchmem."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config, self._options = config, options
        self._loaded = False

    def load(self) -> None:
        """Imports and registers the parts of the plugin that this run needs."""
        from pytest_torchmem.baselines.store import BaselineStore
        from pytest_torchmem.plugin.repeat import RepeatPlugin
        from pytest_torchmem.plugin.runtest import RuntestPlugin
        from pytest_torchmem.plugin.session import SessionPlugin
        from pytest_torchmem.plugin.stale_entries import StaleEntryPlugin

        self._loaded = True
        options, register = self._options, self._config.pluginmanager.register
        if options.against is not None:
            from pytest_torchmem.plugin.against import AgainstPlugin

            register(AgainstPlugin(self._config, options), AGAINST_PLUGIN)
        store = BaselineStore(options.baseline_dir, mends=options.update)
        self._runtest = RuntestPlugin(options, store)
        register(self._runtest, "torchmem-runtest")
        if options.repeat > 1:
            repeat = RepeatPlugin(options.repeat, measure_all=options.measure_all)
            register(repeat, "torchmem-repeat")
        stale_entries = StaleEntryPlugin(options, store)
        if options.compare:
            register(stale_entries, "torchmem-stale-entries")
        # xdist's workers only check tests; their controller reports and writes.
        if not hasattr(self._config, "workerinput"):
            register(session := SessionPlugin(options, store, stale_entries.uncollected), _SESSION)
            if options.reports:
                from pytest_torchmem.plugin.report_files import ReportFilesPlugin

                register(ReportFilesPlugin(options.reports, session), "torchmem-reports")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Loads now, since a fixture may start a process that has to find `ChildResults`."""
        if not self._loaded and uses_torchmem(item):
            self.load()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """A hook or a fixture may have added a marker since collection."""
        yield
        if not self._loaded and uses_torchmem(item):
            self.load()
            self._runtest.read_markers_of(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        markers = count_markers(item)
        yield
        if count_markers(item) > markers:
            __tracebackhide__ = False  # With no frame left, pytest would add a line to say so.
            raise pytest.fail.Exception(_TOO_LATE, pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """xdist's controller collects nothing, and only gets reports."""
        if not self._loaded and hasattr(report, REPORT_ATTRIBUTE):
            self.load()
            if session := self._config.pluginmanager.get_plugin(_SESSION):
                session.pytest_runtest_logreport(report)
