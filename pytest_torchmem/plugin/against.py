"""``--torchmem-against``: reads a revision's baselines, and carries the comparisons with them."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_torchmem.checks.comparison import Comparison
from pytest_torchmem.checks.explanation import explain
from pytest_torchmem.checks.note_actions import visible
from pytest_torchmem.checks.report_details import details_of
from pytest_torchmem.checks.results import ItemResult, MeasurementResult, result_of
from pytest_torchmem.git.errors import GitError
from pytest_torchmem.multiprocess.serialization import decode, encode
from pytest_torchmem.plugin.markers import MarkerSettings
from pytest_torchmem.plugin.options import Options
from pytest_torchmem.review.against import (
    BesideRevision,
    RevisionBaselines,
    RevisionResults,
    hides_failure,
)
from pytest_torchmem.review.snapshots import Place
from pytest_torchmem.text.tables import printable

_ATTRIBUTE = _WORKER_INPUT = "torchmem_against"
_WAITING = pytest.StashKey[list[tuple[Comparison, MeasurementResult, MarkerSettings]]]()


class AgainstPlugin:
    """Runs in every process: the one that measures also compares, since it knows the lines."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        assert options.against is not None
        commit = getattr(config, "workerinput", {}).get(_WORKER_INPUT)
        try:
            self._baselines = RevisionBaselines(
                options.against, config.rootpath, options.baseline_dir, commit
            )
        except GitError as error:
            raise pytest.UsageError(f"--torchmem-against: {printable(str(error))}") from None
        self._options = options
        self._received: dict[Place, list[BesideRevision]] = {}

    def add(
        self, item: pytest.Item, own: Comparison, result: MeasurementResult, markers: MarkerSettings
    ) -> None:
        """It is compared after the test's teardown, when the mocks of its fixtures are gone."""
        item.stash.setdefault(_WAITING, []).append((own, result._replace(update=None), markers))

    def _beside(
        self, own: Comparison, result: MeasurementResult, markers: MarkerSettings
    ) -> BesideRevision:
        options, compared = self._options, own
        if markers.baseline:
            place, tolerances = (
                Place(result.file, result.key),
                markers.tolerances + options.tolerances,
            )
            compared = self._baselines.compare(place, own, tolerances)
        is_own = not options.update and hides_failure(compared, own, strict=options.strict)
        if not (is_own or compared is own):
            notes = visible(compared.notes, options.note_actions)
            compared, details = compared._replace(notes=notes), None
            if options.reports:
                details = details_of(compared, markers.budgets, advice=options.needs_timelines)
            result = result_of(compared, result.file, result.key, details, None, result.variation)
        causes = explain(own if is_own else compared).main
        return BesideRevision(result, causes, own.findings, is_own)

    def results(self, results: Sequence[ItemResult]) -> RevisionResults:
        """Of a test that ran several times, the attempt that the session has kept."""
        kept = {
            Place(one.file, one.key): one.findings for test in results for one in test.measurements
        }
        beside = {
            place: one
            for place, findings in kept.items()
            for one in self._received.get(place, ())
            if one.own_findings == findings
        }
        return self._baselines.results(beside)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A fetch may move the branch before a worker starts.
        node.workerinput[_WORKER_INPUT] = self._baselines.revision.commit

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" and _WAITING in item.stash:
            texts = []
            for own, result, markers in item.stash[_WAITING]:
                try:
                    beside = self._beside(own, result, markers)
                # A session's fixture may mock anything, and this flag must never fail a test.
                except Exception as error:
                    why = f"unknown, since comparing with the revision raised {error!r}"
                    beside = BesideRevision(result, [why], own.findings, is_own=True)
                texts.append(encode(beside))
            setattr(report, _ATTRIBUTE, texts)
            del item.stash[_WAITING]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for text in getattr(report, _ATTRIBUTE, ()):
            one = decode(text, BesideRevision)
            self._received.setdefault(Place(one.shown.file, one.shown.key), []).append(one)
