"""Finds the entries of tests that their file does not have in this run.

It looks at what each module and class yields when it is collected, which is before ``-k``,
``--lf``, node ids or any other way of selecting tests is applied. Whether another machine would
collect them cannot be known, so they are stale only if the user says so.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import NamedTuple

import pytest

from pytest_torchmem.baselines.entries import file_for
from pytest_torchmem.baselines.pruning import UnusedEntry, checked_keys, unused_by_missing_test
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.multiprocess.serialization import encode
from pytest_torchmem.plugin.node_ids import NAME_AS_COLLECTED, location_of, name_in_file
from pytest_torchmem.plugin.options import Options

WORKER_OUTPUT = "torchmem_uncollected"
_KEEP_REASON = (
    "its test was not collected, but may be on another machine. If it is gone, "
    "--torchmem-prune-uncollected deletes it"
)

_Scope = pytest.Module | pytest.Class


class Uncollected(NamedTuple):
    """The entries whose test was not collected, and the errors from reading baseline files."""

    unused_entries: set[UnusedEntry]
    errors: set[str]


class StaleEntryPlugin:
    """Compares what each module and class yields with the tests in its baseline file."""

    def __init__(self, options: Options, store: BaselineStore) -> None:
        self.uncollected = Uncollected(set(), set())
        self._options, self._store = options, store
        self._scopes: dict[str, dict[str, dict[str, list[str]]]] = {}

    # Innermost, because --lf thins out the result in a wrapper of its own.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        for node in report.result:
            node.stash[NAME_AS_COLLECTED] = node.name
        # Subclasses of Module, such as doctest's, find other tests in the same file.
        if type(collector) is pytest.Module or isinstance(collector, pytest.Class):
            # For a file without a failure, --lf reports no tests and does not collect it.
            unread = not report.result and collector.config.getoption("lf", False)
            if report.passed and not unread:
                try:
                    self._compare(collector, report)
                except BaselineError as error:
                    self.uncollected.errors.add(str(error))
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # xdist's controller never collects, and with every test gone no report could carry this.
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[WORKER_OUTPUT] = encode(self.uncollected)

    def _compare(self, collector: _Scope, report: pytest.CollectReport) -> None:
        file = file_for(location_of(collector).path)
        tests = self._store.tests(file)
        if file not in self._scopes:
            self._scopes[file] = _by_scope(tests)
        found = {node.name for node in report.result}
        keep_reason = "" if self._options.prune_uncollected else _KEEP_REASON
        for name, inside in self._scopes[file].get(name_in_file(collector), {}).items():
            if name not in found and not _is_doctest(name, collector):
                for test in inside:
                    if keys := checked_keys(tests[test], measure_all=self._options.measure_all):
                        unused = unused_by_missing_test(file, keys, keep_reason)
                        self.uncollected.unused_entries.update(unused)


def _by_scope(tests: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """For the module and each class, the names in it, and the tests at or under each name."""
    scopes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for test in tests:
        path, bracket, parameters = test.partition("[")
        names = path.split("::")
        names[-1] += bracket + parameters
        for depth, name in enumerate(names):
            scopes["::".join(names[:depth])][name].append(test)
    return scopes


def _is_doctest(name: str, collector: _Scope) -> bool:
    """Doctests share the baseline file, under dotted names or that of their module."""
    module = collector.module
    is_modules_own = name == module.__name__ and ">>>" in (module.__doc__ or "")
    return is_modules_own or not name.partition("[")[0].isidentifier()
