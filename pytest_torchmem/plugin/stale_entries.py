"""Finds the entries of tests that their file no longer has.

It looks at what each module and class yields when it is collected, which is before ``-k``,
``--lf``, node ids or any other way of selecting tests is applied.
"""

import sys
from collections import defaultdict
from collections.abc import Generator, Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_torchmem.baselines.defined_tests import DefinedTests
from pytest_torchmem.baselines.entries import file_for
from pytest_torchmem.baselines.pruning import UnusedEntry, checked_keys, unused_by_missing_test
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.multiprocess.serialization import encode
from pytest_torchmem.plugin.node_ids import NAME_AS_COLLECTED, location_of, name_in_file

WORKER_OUTPUT = "torchmem_uncollected"
_CONDITIONAL = "its file may define the test on another machine"
_PARAMETERS = "its parameters are computed, so they may differ on another machine"

_Scope = pytest.Module | pytest.Class
_defined_tests = lru_cache(maxsize=16)(DefinedTests)


class Uncollected(NamedTuple):
    """The entries whose test was not collected, and the errors from reading baseline files."""

    unused_entries: set[UnusedEntry]
    errors: set[str]


class StaleEntryPlugin:
    """Compares what each module and class yields with the tests in its baseline file."""

    def __init__(self, store: BaselineStore, *, measure_all: bool) -> None:
        self.uncollected = Uncollected(set(), set())
        self._store, self._measure_all = store, measure_all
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
        _defined_tests.cache_clear()
        # xdist's controller never collects, and with every test gone no report could carry this.
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[WORKER_OUTPUT] = encode(self.uncollected)

    def _compare(self, collector: _Scope, report: pytest.CollectReport) -> None:
        file = file_for(location_of(collector).path)
        tests = self._store.tests(file)
        if file not in self._scopes:
            self._scopes[file] = _by_scope(tests)
        scope = _CollectedScope(collector, report)
        for name, inside in self._scopes[file].get(name_in_file(collector), {}).items():
            if name not in scope.found and scope.could_yield(name):
                for test in inside:
                    if keys := checked_keys(tests[test], measure_all=self._measure_all):
                        unused = unused_by_missing_test(file, keys, scope.keep_reason(name))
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


class _CollectedScope:
    """A module or class, as it was collected and as it is written."""

    def __init__(self, collector: _Scope, report: pytest.CollectReport) -> None:
        self._collector = collector
        self._path = [name for name in name_in_file(collector).split("::") if name]
        self.found = {node.name: node for node in report.result}
        self._functions = {name.partition("[")[0]: node for name, node in self.found.items()}

    def could_yield(self, name: str) -> bool:
        """False for doctests, which share the baseline file under dotted or module names."""
        module = self._collector.module
        is_doctest = name == module.__name__ and ">>>" in (module.__doc__ or "")
        return name.partition("[")[0].isidentifier() and not is_doctest

    def keep_reason(self, name: str) -> str:
        """Why a test that was not found here might be found elsewhere, if it might."""
        function = name.partition("[")[0]
        try:
            if function in self._functions:
                return "" if self._has_fixed_parameters(function) else _PARAMETERS
            # Decorators such as parameterized.expand replace test_a by test_a_0, test_a_1, ...
            stems = {function[:n] for n, char in enumerate(f"{function}_") if char == "_"}
            may_gain_names = _defined_tests(self._collector.path).may_gain_names(self._path)
            return _CONDITIONAL if may_gain_names or stems & self._uncollected_names else ""
        except (OSError, SyntaxError, ValueError, RecursionError):
            return "the source of its file cannot be read"

    def _has_fixed_parameters(self, function: str) -> bool:
        fixed = self._fixed_arguments.get(function)
        callspec = getattr(self._functions[function], "callspec", None)
        return fixed is not None and fixed.issuperset(callspec.params if callspec else ())

    @cached_property
    def _fixed_arguments(self) -> dict[str, set[str] | None]:
        collector = self._collector
        hooks = collector.ihook.pytest_generate_tests.get_hookimpls()
        if any(hook.plugin_name.endswith("conftest.py") for hook in hooks) or any(
            hasattr(owner, "pytest_generate_tests") for owner in (collector.module, collector.obj)
        ):
            return {}
        return _defined_tests(collector.path).fixed_arguments(self._path)

    @cached_property
    def _uncollected_names(self) -> set[str]:
        names = _defined_tests(self._collector.path).names(self._path)
        for cls in getattr(self._collector.obj, "__mro__", ()):
            file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
            if file.endswith(".py"):
                names |= _defined_tests(Path(file)).names(cls.__qualname__.split("."))
        return names - self._functions.keys()
