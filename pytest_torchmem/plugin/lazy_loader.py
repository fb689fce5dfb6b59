"""Loads the plugin lazily, when a collected test has a torchmem marker or fixture."""

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_torchmem.plugin.detection import REPORT_ATTRIBUTE, count_markers, uses_torchmem
from pytest_torchmem.plugin.options import Options

if TYPE_CHECKING:
    from pytest_torchmem.plugin.runtest import RuntestPlugin
    from pytest_torchmem.plugin.session import SessionPlugin

_TOO_LATE = (
    "a memory_budget or torchmem marker was added while the test ran, which is too late for it to "
    "hold. Add it in a fixture, or assert on the measurement."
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

    def load(self) -> tuple["RuntestPlugin", "SessionPlugin | None"]:
        from pytest_torchmem.plugin.registration import register_plugins

        self._loaded = True
        return register_plugins(self._config, self._options)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Before any fixture starts a process that will need the address of `ChildResults`."""
        if not self._loaded and uses_torchmem(item):
            self.load()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """A hook or a fixture may have added a marker since."""
        yield
        if not self._loaded and uses_torchmem(item):
            runtest, _ = self.load()
            runtest.read_markers_of(item)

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
            _, session = self.load()
            if session is not None:
                session.pytest_runtest_logreport(report)
