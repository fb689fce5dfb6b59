"""Checks one test's measurements against its budgets, its baselines and ``--torchmem-notes``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pytest

from pytest_torchmem.baselines.entries import Entry, EntryKey, device_kind, entry_of, is_available
from pytest_torchmem.baselines.pruning import UnusedEntry, checked_keys, unused_by_passed_test
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.checks.budgets import unenforced
from pytest_torchmem.checks.comparison import (
    Comparison,
    Status,
    check_budgets,
    compare,
    environment_notes,
    overall,
    worst_first,
)
from pytest_torchmem.checks.note_actions import errors_among, visible
from pytest_torchmem.checks.report_details import details_of
from pytest_torchmem.checks.results import ItemResult, result_of
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.measurement import Measurement
from pytest_torchmem.multiprocess.ranks import Rank, rank_in
from pytest_torchmem.notes import OTHER_ENVIRONMENT, Note
from pytest_torchmem.plugin.markers import MarkerSettings
from pytest_torchmem.plugin.node_ids import command_for, location_of, name_in_file
from pytest_torchmem.plugin.options import Options
from pytest_torchmem.reports.failure import (
    describe,
    describe_note,
    describe_unenforced,
    describe_unmeasured,
)


class ItemMeasurements(NamedTuple):
    """What one test measured."""

    measurements: Sequence[Measurement] = ()
    automatic: bool = False
    """Nothing but ``--torchmem-all`` asked for them."""
    unmeasured: str = ""
    rank: Rank | None = None
    """Set if the other ranks run a pytest of their own, and check their own entries."""


class ItemChecker:
    """Fills in ``result`` for the session, and ``failures`` with why the test must fail."""

    def __init__(
        self, item: pytest.Item, markers: MarkerSettings, options: Options, store: BaselineStore
    ) -> None:
        self._item, self._markers, self._options, self._store = item, markers, options, store
        location = location_of(item)
        self.result = ItemResult(
            location.baseline_file, location.test_file, name_in_file(item), [], [], ""
        )
        self.failures: list[str] = []

    def check(self, measured: ItemMeasurements) -> None:
        recorded = self._recorded(needed=bool(measured.measurements) and self._markers.baseline)
        file, options = self.result.file, self._options
        failed, made = [], []
        for measurement in measured.measurements:
            made.append(
                key := EntryKey(self.result.test, measurement.name, device_kind(measurement))
            )
            comparison = self._compare(measurement, measured.automatic, recorded, key)
            details = details_of(comparison, self._markers.budgets) if options.reports else None
            # If another environment is an error, an update must be able to end that.
            errors = errors_among(comparison.notes, options.note_actions)
            errors = [note for note in errors if note.code == OTHER_ENVIRONMENT.code]
            self.check_notes([] if options.update else errors)
            save = options.update and (comparison.is_outdated or bool(errors))
            self.result.measurements.append(result_of(comparison, file, key, details, save=save))
            if failing := [found for found in comparison.findings if self._fails(found.status)]:
                failed.append((comparison, failing))
        if failed and not (measured.automatic and not recorded and self._expects_to_fail()):
            flags = ["--torchmem-all"] * measured.automatic + ["--torchmem-update"]
            self.failures.insert(0, describe(failed, command_for(self._item, *flags)))
        if measured.measurements:
            budgets = unenforced(self._markers.budgets, measured.measurements)
            self.failures += map(describe_unenforced, budgets)

        if recorded:
            keys = checked_keys(recorded, measure_all=self._options.measure_all)
            keys = [key for key in keys if not _belongs_to_other_rank(key, measured.rank)]
            if measured.unmeasured:
                own = [key for key in keys if rank_in(key.measurement) == measured.rank]
                self._report_unmeasured(
                    [key for key in own if recorded[key].automatic], measured.unmeasured
                )
                keys = [key for key in keys if not recorded[key].automatic]
            self.result.unused_entries.extend(
                unused_by_passed_test(file, keys, made, measured.rank)
            )
            if not self._markers.baseline:
                keep_reason = "its test has baseline=False, perhaps only on this machine"
                self.result.unused_entries.extend(
                    UnusedEntry(file, k, keep_reason) for k in keys if k in made
                )
        self.result = self.result._replace(unmeasured=measured.unmeasured)

    def check_notes(self, notes: Iterable[Note]) -> None:
        messages = map(describe_note, errors_among(notes, self._options.note_actions))
        self.failures += [text for text in dict.fromkeys(messages) if text not in self.failures]

    def _recorded(self, *, needed: bool) -> Mapping[EntryKey, Entry] | None:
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

    def _compare(
        self,
        measurement: Measurement,
        automatic: bool,
        recorded: Mapping[EntryKey, Entry] | None,
        key: EntryKey,
    ) -> Comparison:
        actions, baseline = self._options.note_actions, None
        notes = visible(measurement.notes, actions)
        measurement = replace(measurement, notes=notes)
        entry = entry_of(measurement, automatic=automatic)
        findings = check_budgets(self._markers.budgets, measurement)
        if recorded is None or not self._markers.baseline:
            findings = findings or [overall(Status.UNCOMPARED, entry)]
        elif baseline := recorded.get(key):
            findings += compare(
                baseline, entry, (*self._markers.tolerances, *self._options.tolerances)
            )
            notes += visible(environment_notes(baseline, entry), actions)
        else:
            expected = not self._options.update and self._store.has_any(key.device)
            findings.append(overall(Status.MISSING if expected else Status.NEW, entry))
        return Comparison(measurement, entry, baseline, worst_first(findings), notes)

    def _fails(self, status: Status) -> bool:
        if self._options.update:
            return status is Status.OVER_BUDGET
        return status.fails(strict=self._options.strict)

    def _expects_to_fail(self) -> bool:
        """Such a test may never get an entry, and our failure would hide that it now passes."""
        marks = self._item.iter_markers("xfail")
        return any(any(mark.args or [mark.kwargs.get("condition", True)]) for mark in marks)

    def _report_unmeasured(self, keys: Sequence[EntryKey], reason: str) -> None:
        """The test has these entries, but can no longer be measured."""
        if lost := [key for key in keys if is_available(key.device)]:
            item = self._item
            # The cause may pass, and may touch every test. So only a run of it alone prunes them.
            singled_out = len(item.session.items) == 1 and "::" in "".join(item.config.args)
            if self._options.prune and singled_out:
                self.result.unused_entries.extend(
                    UnusedEntry(self.result.file, key) for key in lost
                )
            else:
                command = command_for(item, "--torchmem-all", "--torchmem-prune")
                self.failures.append(describe_unmeasured(reason, command))


def _belongs_to_other_rank(key: EntryKey, rank: Rank | None) -> bool:
    theirs = rank_in(key.measurement)
    return bool(rank and theirs and theirs != rank and theirs.world_size == rank.world_size)
