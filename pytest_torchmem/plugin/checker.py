"""Checks one test's measurements against its budgets, its baselines and ``--torchmem-notes``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pytest

from pytest_torchmem.baselines import entries, pruning
from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.checks import comparison, first_calls, variation
from pytest_torchmem.checks.causes import KEPT
from pytest_torchmem.checks.comparison import Comparison, Finding, Status
from pytest_torchmem.checks.environments import environment_notes
from pytest_torchmem.checks.explanation import keeps_too_much
from pytest_torchmem.checks.note_actions import errors_among, visible
from pytest_torchmem.checks.report_details import details_of
from pytest_torchmem.checks.results import ItemResult, result_of
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.measurement import Measurement, figures_of
from pytest_torchmem.multiprocess.ranks import Rank, rank_in
from pytest_torchmem.notes import OLDER_RELEASE, OTHER_ENVIRONMENT, Note
from pytest_torchmem.plugin.detection import AGAINST_PLUGIN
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
    earlier: Sequence[Sequence[Measurement]] = ()
    """What each earlier run under ``--torchmem-repeat`` measured."""

    @property
    def of_all_runs(self) -> list[Measurement]:
        return [one for run in (*self.earlier, self.measurements) for one in run]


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
            recorded = self._recorded(needed=bool(measured.of_all_runs) and self._markers.baseline)
            if measured.of_all_runs:
                self._check_figures(measured, recorded)
            if recorded:
                self._find_unused_entries(measured, recorded)
        self._check_notes(note for one in measured.of_all_runs for note in one.notes)
        self._check_notes(profile_notes)

    def keeps_too_much(self, measurement: Measurement) -> bool:
        """Whether it will fail for its leak or what it retains. Asked as soon as it is made."""
        findings = comparison.check_budgets(self._markers.budgets, measurement)
        key = EntryKey(self.result.test, measurement.name, entries.device_kind(measurement))
        baseline = (self._recorded(needed=False) or {}).get(key)
        if baseline and self._markers.baseline and not self._options.update:
            now = Entry(figures_of(measurement, KEPT), {}, {})
            tolerances = self._markers.tolerances + self._options.tolerances
            findings += comparison.compare(baseline, now, tolerances)
        return any(map(keeps_too_much, findings))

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
        budgets, failed = self._markers.budgets, []
        for key, runs in self._runs_by_key(measured).items():
            compared = self._check_runs(key, runs, measured.automatic, recorded)
            if failing := [found for found in compared.findings if self._fails(found.status)]:
                failed.append((compared, failing))
        if failed and not (measured.automatic and not recorded and self._is_xfail()):
            flags = ["--torchmem-all"] * measured.automatic + ["--torchmem-update"]
            needed = (variation.runs_to_record(one) for one, _ in failed)
            if (count := max(self._options.repeat, *needed)) > 1:
                flags.append(f"--torchmem-repeat={count}")
            command, verbose = (
                command_for(self._item, *flags),
                self._item.config.get_verbosity() > 0,
            )
            self.failures.insert(0, failure.describe(failed, command, verbose=verbose))
        for budget in budgets:
            amounts = (budget.amount_in(one) for one in measured.of_all_runs)
            if not budget.inherited and all(amount is None for amount in amounts):
                self.failures.append(failure.describe_unenforced(budget))

    def _runs_by_key(self, measured: ItemMeasurements) -> dict[EntryKey, list[Measurement | None]]:
        runs = [
            {EntryKey(self.result.test, one.name, entries.device_kind(one)): one for one in run}
            for run in (*measured.earlier, measured.measurements)
        ]
        keys = dict.fromkeys(key for run in runs for key in run)
        return {key: [run.get(key) for run in runs] for key in keys}

    def _check_runs(
        self,
        key: EntryKey,
        runs: Sequence[Measurement | None],
        automatic: bool,
        recorded: _Entries | None,
    ) -> Comparison:
        """Adds the result of one measurement. Each run must pass, and the worst is shown."""
        options, merged = self._options, variation.merge_runs(runs, automatic=automatic)
        made = sorted(filter(None, runs), key=lambda one: one is not merged.typical)
        each = [self._compare(one, automatic, key, recorded) for one in made]
        compared = min(each, key=lambda one: one.findings[0].status)
        errors = errors_among(compared.notes, options.note_actions)
        errors = [note for note in errors if note.code in _ABOUT_THE_BASELINE]
        update, baseline = None, compared.baseline
        if not options.update:
            self._check_notes(errors)
        # If a baseline from another environment is an error, an update replaces it.
        elif self._markers.baseline and (
            errors
            or (baseline and baseline.conflict)
            or any(one.is_outdated for one in each)
            or variation.tells_more(merged.entry, baseline, len(runs))
        ):
            moved = comparison.moved_figures([found for one in each for found in one.findings])
            update = variation.with_known_variation(merged.entry, baseline, moved, len(runs))
        details = None
        if options.reports:
            details = details_of(compared, self._markers.budgets, advice=options.needs_timelines)
        result = result_of(compared, self.result.file, key, details, update, merged.variation)
        self.result.measurements.append(result)
        if against := self._item.config.pluginmanager.get_plugin(AGAINST_PLUGIN):
            against.add(self._item, compared, result, self._markers)
        return compared

    def _compare(
        self, measurement: Measurement, automatic: bool, key: EntryKey, recorded: _Entries | None
    ) -> Comparison:
        options, markers, baseline, excused = self._options, self._markers, None, False
        notes = visible(measurement.notes, options.note_actions)
        measurement = replace(measurement, notes=notes)
        entry = entries.entry_of(measurement, automatic=automatic)
        findings = comparison.check_budgets(markers.budgets, measurement)
        if recorded is None or not markers.baseline:
            findings = findings or [comparison.overall(Status.UNCOMPARED, entry)]
        elif baseline := recorded.get(key):
            changes, excused = self._changes_from(baseline, entry, measurement)
            findings += changes
            if baseline.conflict and not options.update:
                findings.append(
                    comparison.overall(Status.MISSING, entry)._replace(is_conflict=True)
                )
            moved = comparison.moved_figures(changes)
            others = environment_notes(baseline, entry, key.device, moved)
            notes += visible(others, options.note_actions)
        elif excused := automatic and self._only_fills_a_cache(entry, measurement):
            findings.append(comparison.overall(Status.UNCOMPARED, entry))
        else:
            expected = not options.update and self._store.has_any(key.device)
            findings.append(comparison.overall(Status.MISSING if expected else Status.NEW, entry))
        findings = comparison.worst_first(findings)
        return Comparison(measurement, entry, baseline, findings, notes, excused)

    def _changes_from(
        self, baseline: Entry, entry: Entry, measurement: Measurement
    ) -> tuple[list[Finding], bool]:
        """The findings, and whether they allow for a cache that this run filled."""
        tolerances = self._markers.tolerances + self._options.tolerances
        findings = comparison.compare(baseline, entry, tolerances)
        if any(one.status in (Status.REGRESSED, Status.NEW) for one in findings):
            known = self._store.first_calls(entries.device_kind(measurement))
            if extra := first_calls.allowance(known, measurement, baseline):
                return comparison.compare(baseline, entry, tolerances, extra), True
        return findings, False

    def _only_fills_a_cache(self, entry: Entry, measurement: Measurement) -> bool:
        """Such a test had nothing to measure when it was recorded after another."""
        findings, excused = self._changes_from(variation.emptied(entry), entry, measurement)
        return excused and not comparison.moved_figures(findings)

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
        keys = [key for key in keys if key in made or not recorded[key].may_be_absent]
        unused += pruning.unused_by_passed_test(file, keys, made, measured.rank)
        if not self._markers.baseline:
            keep_reason = "its test has baseline=False, perhaps only on this machine"
            unused += [pruning.UnusedEntry(file, key, keep_reason) for key in keys if key in made]


def _belongs_to_other_rank(key: EntryKey, rank: Rank | None) -> bool:
    theirs = rank_in(key.measurement)
    return bool(rank and theirs and theirs != rank and theirs.world_size == rank.world_size)
