"""Gives each test on the virtual GPU a fresh allocator, and reports its made-up values."""

import sys
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchmem.checks.note_actions import errors_among, visible
from pytest_torchmem.notes import Note
from pytest_torchmem.plugin.detection import uses_torchmem
from pytest_torchmem.plugin.options import Options
from pytest_torchmem.reports.failure import describe_note
from pytest_torchmem.text.tables import made_up_value, note_lines
from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings

if TYPE_CHECKING:
    from pytest_torchmem.virtual_gpu.device import VirtualCuda
    from pytest_torchmem.virtual_gpu.fresh_cache import FreshCache

_READ_MADE_UP = "torchmem_read_made_up_values"


class VirtualGpuPlugin:
    """Makes ``reserved`` independent of the order of tests, and reports reads of made-up values.

    A test's ``reserved`` is what it adds to an empty cache, plus the bytes of the tensors that its
    modules and its wider-scoped fixtures made. Nothing here imports torch before the tests do.
    """

    def __init__(self, options: Options, settings: VirtualGpuSettings) -> None:
        self._options, self._settings = options, settings
        self._made_by: dict[object, Counter[str]] = defaultdict(Counter)
        """The bytes on each device, by the collector or the name of the fixture that made them."""
        self._counted: Counter[str] = Counter()

    def pytest_report_header(self) -> str:
        gpu, count = self._settings.gpu, self._settings.count
        header = f"torchmem: {count} virtual {gpu.name}, which runs no kernel"
        if self._settings.is_rank:
            header += f"; rank 0 of {self._settings.world_size}, without NCCL's buffers"
        return header

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        with self._counting_for(collector):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._item = item
        # pytest keeps the last failure's frames, and so its tensors, until the next test is called.
        for name in ("last_exc", "last_value", "last_traceback", "last_type"):
            vars(sys).pop(name, None)
        if _torch_is_loaded():
            _device().made_up_reads.clear()
            self._reset_cache()
        yield

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            return (yield)
        # It is set up for only the first of its tests, which must not differ from the others.
        self._made_by.pop(fixturedef.argname, None)
        with self._counting_for(fixturedef.argname):
            value = yield
        if _torch_is_loaded():
            self._reset_cache()
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        if errors := errors_among(self._made_up_notes(), self._options.note_actions):
            __tracebackhide__ = False  # With no frame left, pytest would add a line to say so.
            raise pytest.fail.Exception(describe_note(errors[0]), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if found := visible(self._made_up_notes(), self._options.note_actions):
            setattr(report, _READ_MADE_UP, True)
            # On the failure itself, since --show-capture would hide a section of the report.
            if report.failed and (add := getattr(report.longrepr, "addsection", None)):
                add("torchmem: this test ran on a virtual GPU", "\n".join(note_lines(found[:5])))
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        passed = terminalreporter.stats.get("passed", ())
        if tests := sorted(report.nodeid for report in passed if hasattr(report, _READ_MADE_UP)):
            terminalreporter.write_line(
                f"torchmem: {len(tests)} passed after reading a made-up value, such as {tests[0]}. "
                "--torchmem-notes=error:made-up-value names the lines.",
                yellow=True,
            )

    def pytest_unconfigure(self) -> None:
        if _torch_is_loaded():
            self._cache.release()

    def _made_up_notes(self) -> list[Note]:
        return list(map(made_up_value, _device().made_up_reads)) if _torch_is_loaded() else []

    @cached_property
    def _cache(self) -> "FreshCache":
        from pytest_torchmem.virtual_gpu.fresh_cache import FreshCache

        return FreshCache()

    def _reset_cache(self) -> None:
        item = self._item
        reserved = self._cache.reset(fill=self._options.measure_all or uses_torchmem(item))
        for owner in (*item.listchain(), *getattr(item, "fixturenames", ())):
            reserved.subtract(self._made_by.get(owner, {}))
        _device().start_test(reserved)

    @contextmanager
    def _counting_for(self, owner: object) -> Iterator[None]:
        live, counted = _live_bytes(), self._counted
        yield
        # A session collects its modules, and a fixture may ask for another: the innermost counts.
        if made := _live_bytes() - live - (self._counted - counted):
            self._made_by[owner] = made
            self._counted = self._counted + made


def _torch_is_loaded() -> bool:
    return "pytest_torchmem.virtual_gpu.device" in sys.modules


def _device() -> "VirtualCuda":
    from pytest_torchmem.virtual_gpu.device import installed_device

    return installed_device()


def _live_bytes() -> Counter[str]:
    if not _torch_is_loaded():
        return Counter()
    from pytest_torchmem.virtual_gpu.fresh_cache import requested_bytes

    return requested_bytes()
