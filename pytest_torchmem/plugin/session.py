"""Gathers the results of a run, writes baselines and prints the summary."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.merging import conflicts_in
from pytest_torchmem.baselines.pruning import UnusedEntry, unused_by_missing_files
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.checks.results import BaselineChanges, ItemResult
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.multiprocess.serialization import decode
from pytest_torchmem.plugin.detection import AGAINST_PLUGIN
from pytest_torchmem.plugin.options import Options
from pytest_torchmem.plugin.result_collector import ResultCollector
from pytest_torchmem.plugin.stale_entries import WORKER_OUTPUT, Uncollected
from pytest_torchmem.reports.summary import Summary
from pytest_torchmem.text.tables import short_path

if TYPE_CHECKING:
    from pytest_torchmem.review.against import RevisionResults

_DRY_RUNS = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
_ABORTED = (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR)


def fail_run(session: pytest.Session, errors: Sequence[str]) -> None:
    """For errors that belong to no test. They are printed here only if no summary will be."""
    if errors:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if session.config.getoption("no_summary", True):
            print("", *errors, sep="\ntorchmem: ", file=sys.stderr)


class SessionPlugin:
    """Runs in the main process only: under xdist, in the controller."""

    def __init__(self, options: Options, store: BaselineStore, uncollected: Uncollected) -> None:
        self._options, self._store, self._uncollected = options, store, uncollected
        self._workers: list[Uncollected] = []
        self._collector = ResultCollector()
        self._interrupted = False
        self.results: list[ItemResult] = []
        self.changes: BaselineChanges | None = None
        """Both are set when the session finishes. A dry run leaves ``changes`` as ``None``."""
        self.against: RevisionResults | None = None
        self.mended: dict[str, list[EntryKey]] = {}
        """The files that had conflict markers, with the entries that are still conflicts."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._collector.add(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if text := getattr(node, "workeroutput", {}).get(WORKER_OUTPUT):
            self._workers.append(decode(text, Uncollected))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # Subclasses stand for a collection error, or for -x under xdist.
        self._interrupted = excinfo.type is KeyboardInterrupt

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        options, config = self._options, session.config
        self.results = self._collector.results()
        if not options.compare or any(config.getoption(name, False) for name in _DRY_RUNS):
            return
        changes = self.changes = BaselineChanges(
            short_path(str(options.baseline_dir)), options.update, options.prune, options.strict
        )
        aborted = self._interrupted or session.exitstatus in _ABORTED
        if not aborted:
            self._find_unused_entries(changes, config)
        self._write(changes, self._store.files_to_mend() if options.update else [])
        if against := config.pluginmanager.get_plugin(AGAINST_PLUGIN):
            self.against = against.results(self.results)
        if options.strict and not aborted:
            if not self._store.has_any():
                changes.errors.append(f"--torchmem-strict: {changes.directory} has no baselines.")
            if changes.stale and not options.prune:
                changes.errors.append("--torchmem-strict: there are stale baselines.")
        fail_run(session, changes.errors)

    def _find_unused_entries(self, changes: BaselineChanges, config: pytest.Config) -> None:
        options, processes = self._options, self._workers or [self._uncollected]
        # Workers may be different machines, so a test is gone only if none of them has it.
        found = set.intersection(*(one.unused_entries for one in processes))
        found.update(
            unused_by_missing_files(self._store, config.rootpath, measure_all=options.measure_all)
        )
        for result in self.results:
            found.update(result.unused_entries if result.complete else ())
        # A plugin may have added a test after its file was collected.
        alive = {(one.file, one.key) for result in self.results for one in result.measurements}
        for unused in sorted(found):
            if unused.keep_reason:
                changes.kept.append(unused)
            elif (unused.file, unused.key) not in alive:
                changes.stale.append(unused)
        if options.prune or options.strict:
            changes.errors += sorted(set().union(*(one.errors for one in processes)))

    def _write(self, changes: BaselineChanges, to_mend: Sequence[str]) -> None:
        added: dict[str, dict[EntryKey, Entry]] = defaultdict(dict)
        removed: dict[str, list[UnusedEntry]] = defaultdict(list)
        test_files = {result.file: result.test_file for result in self.results}
        for result in self.results:
            for measured in result.measurements:
                if measured.update and result.passed:
                    added[measured.file][measured.key] = measured.update
                elif measured.update:
                    changes.not_saved += 1
        for unused in changes.stale if self._options.prune else ():
            removed[unused.file].append(unused)
        for file in sorted({*added, *removed, *to_mend}):
            keys = {unused.key for unused in removed[file]}
            try:
                self._store.apply(file, added[file], keys, test_files.get(file))
            except BaselineError as error:
                changes.errors.append(str(error))
            else:
                changes.written += len(added[file])
                changes.deleted += removed[file]
                if file in to_mend:
                    with suppress(BaselineError):
                        self.mended[file] = conflicts_in(self._store.contents(file))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        config = terminalreporter.config
        width, verbose = config.get_terminal_writer().fullwidth, config.get_verbosity() > 0
        summary = Summary(self.results, width, verbose=verbose, against=self.against)
        if self.changes is None:
            # A budget is enforced without any flag, so a note on its figure is shown too.
            summary.add_notes()
        else:
            summary.add_measurements()
            summary.add_variation()
            summary.add_unmeasured()
            summary.add_revision()
            summary.add_mended(self.mended)
            summary.add_baseline_changes(self.changes)
        if summary.lines:
            terminalreporter.write_sep("=", "torchmem")
        for text, style in summary.lines:
            terminalreporter.write_line(text, **({style: True} if style else {}))
