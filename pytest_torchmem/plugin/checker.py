"""Checks one test's measurements against its budgets, its baselines and ``--torchmem-notes``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pytest

from pytest_torchmem.baselines import entries, pruning
from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.checks import comparison
from pytest_torchmem.checks.comparison import Comparison, Status
from pytest_torchmem.checks.environments import environment_notes
from pytest_torchmem.checks.note_actions import errors_among, visible
from pytest_torchmem.checks.report_details import details_of
from pytest_torchmem.checks.results import ItemResult, result_of
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.measurement import Measurement, figures_of
from pytest_torchmem.multiprocess.ranks import Rank, rank_in
from pytest_torchmem.notes import OLDER_RELEASE, OTHER_ENVIRONMENT, Note
from pytest_torchmem.plugin.markers import MarkerSettings
from pytest_torchmem.plugin.node_ids import command_for, location_of, name_in_file
from pytest_torchmem.plugin.options import Options
from pytest_torchmem.reports import failure

_Entries = Mapping[EntryKey, Entry]
_ABOUT_THE_BASELINE = (OTHER_ENVIRONMENT.code, OLDER_RELEASE.code)


class ItemMeasurements(NamedTuple):
    """What one test measured."""

    measurements: Sequence[Measurement] = ()
    automatic: bool = False
    """Nothing but ``--torchmem-all`` asked for them."""
    unmeasured: str = ""
    """Why ``--torchmem-all`` could not measure the test, if it could not."""
    rank: Rank | None = None
    """Set if the other ranks run a pytest of their own, and check their own entries."""


class ItemChecker:
    """Fills in ``result`` for the session, and ``failures`` with why the test must fail."""

    def __init__(
        self, item: pytest.Item, markers: MarkerSettings, options: Options, store: BaselineStore
    ) -> None:
        self._item, self._markers, self._options, self._store = item, markers, options, store
        path, in_project = location_of(item)
        test_file = path if in_project else None
        self.result = ItemResult(entries.file_for(path), test_file, name_in_file(item))
        self.failures: list[str] = []

    def check(self, measured: ItemMeasurements, profile_notes: Iterable[Note]) -> None:
        if self._markers.budgets or self._options.compare:
            self.result.unmeasured = measured.unmeasured
            recorded = self._recorded(needed=bool(measured.measurements) and self._markers.baseline)
            if measured.measurements:
                self._check_figures(measured, recorded)
            if recorded:
                self._find_unused_entries(measured, recorded)
        self._check_notes(note for one in measured.measurements for note in one.notes)
        self._check_notes(profile_notes)

    def _recorded(self, *, needed: bool) -> _Entries | None:
        """The test's entries, or ``None`` if it is not compared."""
        if not self._options.compare:
            return None
        try:
            return self._store.tests(self.result.file).get(self.result.test, {})
        except BaselineError:
            # A damaged file must not fail the tests in it that have no use for it.
            if needed:
                raise
            return None

    def _check_figures(self, measured: ItemMeasurements, recorded: _Entries | None) -> None:
        options, budgets, failed = self._options, self._markers.budgets, []
        for measurement in measured.measurements:
            key = EntryKey(self.result.test, measurement.name, entries.device_kind(measurement))
            compared = self._compare(measurement, measured.automatic, key, recorded)
            errors = errors_among(compared.notes, options.note_actions)
            errors = [note for note in errors if note.code in _ABOUT_THE_BASELINE]
            # If a baseline from another environment is an error, an update replaces it.
            save = options.update and (compared.is_outdated or bool(errors))
            if not options.update:
                self._check_notes(errors)
            details = details_of(compared, budgets) if options.reports else None
            result = result_of(compared, self.result.file, key, details, save=save)
            self.result.measurements.append(result)
            if failing := [found for found in compared.findings if self._fails(found.status)]:
                failed.append((compared, failing))
        if failed and not (measured.automatic and not recorded and self._is_xfail()):
            flags = ["--torchmem-all"] * measured.automatic + ["--torchmem-update"]
            self.failures.insert(0, failure.describe(failed, command_for(self._item, *flags)))
        known = {figure for one in measured.measurements for figure in figures_of(one)}
        for budget in budgets:
            if not budget.inherited and budget.figure not in known:
                self.failures.append(failure.describe_unenforced(budget.figure))

    def _compare(
        self, measurement: Measurement, automatic: bool, key: EntryKey, recorded: _Entries | None
    ) -> Comparison:
        options, markers, baseline = self._options, self._markers, None
        notes = visible(measurement.notes, options.note_actions)
        measurement = replace(measurement, notes=notes)
        entry = entries.entry_of(measurement, automatic=automatic)
        findings = comparison.check_budgets(markers.budgets, measurement)
        if recorded is None or not markers.baseline:
            findings = findings or [comparison.overall(Status.UNCOMPARED, entry)]
        elif baseline := recorded.get(key):
            findings += comparison.compare(baseline, entry, markers.tolerances + options.tolerances)
            moved = comparison.moved_figures(findings)
            others = environment_notes(baseline, entry, key.device, moved)
            notes += visible(others, options.note_actions)
        else:
            expected = not options.update and self._store.has_any(key.device)
            findings.append(comparison.overall(Status.MISSING if expected else Status.NEW, entry))
        return Comparison(measurement, entry, baseline, comparison.worst_first(findings), notes)

    def _check_notes(self, notes: Iterable[Note]) -> None:
        for note in errors_among(notes, self._options.note_actions):
            if (message := failure.describe_note(note)) not in self.failures:
                self.failures.append(message)

    def _fails(self, status: Status) -> bool:
        if self._options.update:
            return status is Status.OVER_BUDGET
        return status.fails(strict=self._options.strict)

    def _is_xfail(self) -> bool:
        """Such a test may never get an entry, and our failure would hide that it now passes."""
        marks = self._item.iter_markers("xfail")
        return any(any(mark.args or [mark.kwargs.get("condition", True)]) for mark in marks)

    def _find_unused_entries(self, measured: ItemMeasurements, recorded: _Entries) -> None:
        file, unused = self.result.file, self.result.unused_entries
        made = [one.key for one in self.result.measurements]
        keys = pruning.checked_keys(recorded, measure_all=self._options.measure_all)
        keys = [key for key in keys if not _belongs_to_other_rank(key, measured.rank)]
        if measured.unmeasured:
            own = [key for key in keys if rank_in(key.measurement) == measured.rank]
            lost = [k for k in own if recorded[k].automatic and entries.is_available(k.device)]
            # The cause may be temporary, so prune only if this test was run alone, by its node id.
            runs_alone = len(self._item.session.items) == 1
            if self._options.prune and runs_alone and "::" in "".join(self._item.config.args):
                unused += [pruning.UnusedEntry(file, key) for key in lost]
            elif lost:
                command = command_for(self._item, "--torchmem-all", "--torchmem-prune")
                self.failures.append(failure.describe_unmeasured(measured.unmeasured, command))
            keys = [key for key in keys if not recorded[key].automatic]
        unused += pruning.unused_by_passed_test(file, keys, made, measured.rank)
        if not self._markers.baseline:
            keep_reason = "its test has baseline=False, perhaps only on this machine"
            unused += [pruning.UnusedEntry(file, key, keep_reason) for key in keys if key in made]


def _belongs_to_other_rank(key: EntryKey, rank: Rank | None) -> bool:
    theirs = rank_in(key.measurement)
    return bool(rank and theirs and theirs != rank and theirs.world_size == rank.world_size)
