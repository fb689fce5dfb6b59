"""Measures and checks each test where it runs, so that a regression fails the test itself."""

import linecache
from collections.abc import Generator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import pytest

from pytest_torchmem.baselines.entries import environment
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.errors import BaselineError, MeasurementError, SettingError
from pytest_torchmem.measurement import HolderRequest, Measurement, MeasureOptions
from pytest_torchmem.multiprocess import child_results
from pytest_torchmem.multiprocess.child_results import ChildResult
from pytest_torchmem.multiprocess.ranks import launched_rank, rank_in_group, with_rank
from pytest_torchmem.multiprocess.serialization import encode
from pytest_torchmem.plugin.checker import ItemChecker, ItemMeasurements
from pytest_torchmem.plugin.detection import REPORT_ATTRIBUTE
from pytest_torchmem.plugin.fixture import (
    FIXTURE,
    HOLDER_REQUEST,
    MEASURE_OPTIONS,
    TorchmemFixture,
    finish_test,
)
from pytest_torchmem.plugin.markers import MarkerSettings, read_markers
from pytest_torchmem.plugin.options import Options
from pytest_torchmem.plugin.other_roots import refuse_misplaced_files
from pytest_torchmem.plugin.repeat import RUNS
from pytest_torchmem.plugin.torchrun import TorchrunPlugin, has_torchrun_store

_MARKERS = pytest.StashKey[MarkerSettings]()
_CHECKED = pytest.StashKey[tuple[str, BaseException | None]]()
_NOTHING_MEASURED = (
    "this test is marked and requests the torchmem fixture, but measured nothing. Wrap the step in "
    "`with torchmem.measure():`, or drop the fixture to have the whole test measured."
)
_FIXTURE_UNUSED = "it requests the torchmem fixture, and measures nothing with it."


class RuntestPlugin:
    """Wraps the call phase of each test, and puts the result on its report."""

    def __init__(self, options: Options, store: BaselineStore) -> None:
        self._options, self._store = options, store
        self._children = child_results.ChildResults()
        self._rank = launched_rank()
        self._torchrun: TorchrunPlugin | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        linecache.checkcache()  # An earlier run in this process may have read other text.
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        patch.setenv(child_results.ENVIRONMENT_VARIABLE, self._children.address)
        if self._rank and has_torchrun_store():
            self._torchrun = TorchrunPlugin(self._rank, measure_all=self._options.measure_all)
            config.pluginmanager.register(self._torchrun, "torchmem-torchrun")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # A test is checked while its mocks are in place, and a fake file system has no baselines.
        if self._options.compare:
            environment()
            self._store.has_any("cpu")
            if not (self._options.update or session.config.option.torchmem_baseline_dir):
                refuse_misplaced_files(self._store, session.items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        # Before, for fixtures that measure, and again after, since a fixture may add a marker.
        with suppress(pytest.fail.Exception):
            self.read_markers_of(item)
        yield
        self.read_markers_of(item)

    def read_markers_of(self, item: pytest.Item) -> None:
        try:
            markers = item.stash[_MARKERS] = read_markers(item)
        except SettingError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        is_drawn = self._options.needs_timelines
        limits_rss = any(budget.figure == "rss" for budget in markers.budgets)
        item.stash[MEASURE_OPTIONS] = MeasureOptions(
            is_drawn, limits_rss, is_drawn or bool(markers.budgets)
        )

    # Innermost, so that other plugins' work is not measured with the test.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        markers, options = item.stash[_MARKERS], item.stash[MEASURE_OPTIONS]
        children: list[ChildResult] = []
        opted_in = markers.present or FIXTURE in item.stash
        item.stash[HOLDER_REQUEST] = self._holder_request(item)
        try:
            with self._children.collecting(children, options) if opted_in else nullcontext():
                measured = yield from self._measure(item)
        finally:
            del item.stash[HOLDER_REQUEST]  # It would keep the test's fixtures alive.
        try:
            result, message = self._check(item, measured, children)
        except (BaselineError, MeasurementError) as error:
            result, message = None, str(error)
        # A rank that failed shows only its own message, as the others' mostly repeat it.
        if self._torchrun and (others := self._torchrun.exchange(message)):
            message = message or "\n\n".join(others)
        failure = pytest.fail.Exception(message, pytrace=False) if message else None
        if result is not None:
            item.stash[_CHECKED] = result, failure
        if failure:
            # Only the message is shown. With no frame left, pytest would add a line to say so.
            __tracebackhide__ = False
            raise failure

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _CHECKED in item.stash:
            result, failure = item.stash[_CHECKED]
            del item.stash[_CHECKED]
            # unittest's failures and skips appear only now. The measurement is then incomplete.
            if call.excinfo is None or call.excinfo.value is failure:
                # On the report, it reaches xdist's controller even if the worker crashes later.
                setattr(report, REPORT_ATTRIBUTE, result)
        return report

    def _holder_request(self, item: pytest.Item) -> HolderRequest:
        def is_needed(measurement: Measurement) -> bool:
            if not (measurement.leak or measurement.retained):
                return False
            name = with_rank(self._rank or rank_in_group(), measurement.name)
            checker = ItemChecker(item, item.stash[_MARKERS], self._options, self._store)
            return checker.keeps_too_much(replace(measurement, name=name))

        return HolderRequest(is_needed, partial(_variables_of, item))

    def _measure(self, item: pytest.Item) -> Generator[None, None, ItemMeasurements]:
        """Yields for the test to run."""
        __tracebackhide__ = True
        if FIXTURE in item.stash:
            # Its own blocks must give the same figures with and without --torchmem-all.
            yield
            return ItemMeasurements(unmeasured=_FIXTURE_UNUSED if self._options.measure_all else "")
        if item.stash[_MARKERS].present:
            with TorchmemFixture(item).measure() as whole:
                yield
            return ItemMeasurements([whole])
        if self._options.measure_all:
            from pytest_torchmem.profilers.automatic import measure_automatically

            timeline, holders = self._options.needs_timelines, item.stash[HOLDER_REQUEST]
            with measure_automatically(timeline=timeline, holders=holders) as automatic:
                yield
            measurements = [automatic.measurement] if automatic.measurement else []
            return ItemMeasurements(measurements, automatic=True, unmeasured=automatic.reason or "")
        yield
        return ItemMeasurements()

    def _with_ranks(
        self, measured: ItemMeasurements, children: list[ChildResult], *, whole: bool
    ) -> ItemMeasurements:
        """Adds the measurements of child processes, and puts its rank in the name of each."""
        rank = self._rank or rank_in_group()
        if not (rank or children):
            return measured
        # A test that only starts its ranks has nothing of its own to check.
        own = [m for m in measured.measurements if m.peak or not (children and whole)]
        named: dict[str, Measurement] = {}
        for measurement in (*own, *child_results.measurements_in(children)):
            if (name := with_rank(rank, measurement.name)) in named:
                raise MeasurementError(f"this test already has a measurement named {name!r}.")
            named[name] = replace(measurement, name=name)
        unmeasured = "" if children else measured.unmeasured
        return ItemMeasurements(list(named.values()), measured.automatic, unmeasured, rank)

    def _check(
        self, item: pytest.Item, measured: ItemMeasurements, children: list[ChildResult]
    ) -> tuple[str | None, str]:
        """The result for the session, if there is any, and the failure's message, if it fails."""
        markers = item.stash[_MARKERS]
        # By now the test may have asked for the fixture through request.getfixturevalue.
        own, notes = finish_test(item.stash[FIXTURE]) if FIXTURE in item.stash else ([], [])
        measured = ItemMeasurements(own) if own else measured
        measured = self._with_ranks(measured, children, whole=FIXTURE not in item.stash)
        if markers.present and not measured.measurements:
            raise MeasurementError(_NOTHING_MEASURED)
        if runs := item.stash.get(RUNS, None):
            if runs.puts_off(measured.measurements):
                return None, ""
            measured = measured._replace(earlier=runs.passed)
        checker = ItemChecker(item, markers, self._options, self._store)
        checker.check(measured, notes)
        result = checker.result
        has_content = result.measurements or result.unused_entries or result.unmeasured
        return encode(result) if has_content else None, "\n\n".join(checker.failures)


def _variables_of(item: pytest.Item) -> dict[str, object]:
    module = getattr(item, "module", None)
    own = {**getattr(item, "funcargs", {}), "self": getattr(item, "instance", None)}
    return {**own, **{k: v for k, v in getattr(module, "__dict__", {}).items() if k not in own}}
