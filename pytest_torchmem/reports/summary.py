"""The torchmem section that ends pytest's output."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Literal, TypeAlias

from pytest_torchmem.baselines.entries import EntryKey, is_predicted
from pytest_torchmem.baselines.pruning import UnusedEntry
from pytest_torchmem.checks.comparison import Finding, Status, is_flop_part
from pytest_torchmem.checks.results import BaselineChanges, ItemResult, MeasurementResult
from pytest_torchmem.checks.variation import Variation
from pytest_torchmem.figures import FLOP_PARTS, unit_of
from pytest_torchmem.reports.wording import cells_of, label_of, labels_by_note, status_counts
from pytest_torchmem.text.tables import printable, shorten, table, wrap
from pytest_torchmem.text.units import BYTES

if TYPE_CHECKING:
    from pytest_torchmem.review.against import RevisionResults

_MAX_MEASUREMENTS, _MAX_NOTES, _MAX_NAMES = 20, 5, 10
_HEADERS = ("test", "figure", "baseline", "now", "change")

_Style: TypeAlias = Literal["red", "green", "yellow", "cyan", "bold"] | None
_STYLES: dict[Status, _Style] = {Status.IMPROVED: "green", Status.NEW: "cyan"}


class Summary:
    """Each ``add_`` method appends one part to ``lines``. Unless ``verbose``, long ones are cut."""

    def __init__(
        self,
        results: Sequence[ItemResult],
        width: int,
        *,
        verbose: bool,
        against: "RevisionResults | None" = None,
    ) -> None:
        self.lines: list[tuple[str, _Style]] = []
        self._results, self._width, self._verbose = results, width, verbose
        self._against = against
        self._own = [measured for result in results for measured in result.measurements]
        self._failed = {(one.file, one.test) for one in results if against and not one.passed}
        self._measurements = [against.of(one).shown if against else one for one in self._own]
        self._measurements.sort(
            key=lambda one: (not self._has_failed(one), one.findings[0].order, one.file, one.key)
        )
        self._files_by_test: dict[str, set[str]] = defaultdict(set)
        for measured in self._measurements:
            self._files_by_test[measured.key.test].add(measured.file)

    def add_measurements(self) -> None:
        """The table, worst first, then the notes and the count of each status."""
        counts = status_counts(measured.findings[0].status for measured in self._measurements)
        if self._against:
            self._add_list(self._against.sentence)
        if not self._measurements:
            self.lines.append((counts, "yellow"))
            return
        shown = self._measurements[: None if self._verbose else _MAX_MEASUREMENTS]
        rows: list[tuple[list[str], _Style]] = []
        below: dict[int, list[str]] = {}
        for measured in shown:
            findings = measured.findings
            if not self._verbose:
                main = [finding for finding in findings if not is_flop_part(finding, findings)]
                findings = main if len(rows) < _MAX_MEASUREMENTS else findings[:1]
            for index, finding in enumerate(findings):
                style = self._style(measured, finding)
                rows.append((["" if index else self._label(measured), *cells_of(finding)], style))
                if self._verbose and not index:
                    rows += [(cells, None) for cells in _layer_rows(measured)]
            below[len(rows) - 1] = self._explanation(measured)

        others = table([cells[1:] for cells, _ in rows], "<>>>", _HEADERS[1:])
        room = max(12, self._width - 2 - max(map(len, others)))
        cut = [[shorten(printable(cells[0]), room), *cells[1:]] for cells, _ in rows]
        header, *texts = table(cut, "<<>>>", _HEADERS)
        self.lines.append((header, "bold"))
        for index, (text, (_, style)) in enumerate(zip(texts, rows, strict=True)):
            self.lines += [(text, style), *((line, None) for line in below.get(index, ()))]
        if more := len(self._measurements) - len(shown):
            self.lines.append((f"and {more} more; -v shows all, with their layers", None))
        self.add_notes()
        self.lines += [(text, "bold") for text in wrap(counts, self._width)]

    def add_notes(self) -> None:
        about = labels_by_note((self._label(one), one.notes) for one in self._measurements)
        shown, texts = sorted(about)[: None if self._verbose else _MAX_NOTES], []
        for note in shown:
            first, *others = sorted(about[note])
            if not self._verbose and len(others) > 1:
                first, others = f"{first} and {len(others)} others", []
            texts += wrap(f"note on {', '.join([first, *others])}: {note}", self._width, "  ")
        if more := len(about) - len(shown):
            texts.append(f"and {more} more notes; -v shows all")
        self.lines += [(text, "yellow") for text in texts]

    def add_variation(self) -> None:
        """What ``--torchmem-repeat`` has found, and which tests were let off for a cache."""
        by_cause: dict[str, list[tuple[str, Variation]]] = defaultdict(list)
        for one in self._measurements:
            if one.variation:
                by_cause[one.variation.cause].append((self._label(one), one.variation))
        for cause, found in sorted(by_cause.items()):
            verb = "varies" if len(found) == 1 else "vary"
            self._add_list(f"{len(found)} {verb} between runs. Likely cause: {cause}", "yellow")
            shown = found[: None if self._verbose else _MAX_MEASUREMENTS]
            self.lines += [(f"  {text}", None) for one in shown for text in _variation_lines(*one)]
            if more := len(found) - len(shown):
                self.lines.append((f"  and {more} more; -v shows all", None))
        filled = [one for one in self._measurements if one.made_first_call and not one.variation]
        if filled:
            title = f"{len(filled)} ran first to fill a cache that the baselines allow for"
            self._add_list(title, None, list(map(self._label, filled)))

    def add_unmeasured(self) -> None:
        for reason in sorted({result.unmeasured for result in self._results} - {""}):
            tests = [result.test_id for result in self._results if result.unmeasured == reason]
            self._add_list(f"{len(tests)} not measured: {reason}", "yellow", tests)

    def add_revision(self) -> None:
        """What ``--torchmem-against`` has to say besides the table."""
        if not (against := self._against):
            return
        name = printable(against.revision.name)
        if own := [self._label(one) for one in self._own if against.of(one).is_own]:
            title = f"{len(own)} shown beside the working tree's baseline, and not that of {name}"
            self._add_list(title, "red", own)
        gone = [
            f"{label_of(test, key.measurement)} on {key.device}"
            + (f" (peak {BYTES.format(figures['peak'])})" if "peak" in figures else "")
            for test, (_, key), figures in against.gone
        ]
        if gone:
            verb = "is" if len(gone) == 1 else "are"
            self._add_list(f"{_baselines(len(gone))} of {name} {verb} gone", "yellow", gone)
        for note in against.notes:
            self._add_list(printable(note), "yellow")

    def add_mended(self, mended: Mapping[str, Sequence[EntryKey]]) -> None:
        for file in mended:
            self._add_list(f"mended the merge conflict in {printable(file)}", "bold")
        if left := [UnusedEntry(file, key) for file, keys in mended.items() for key in keys]:
            title = f"{len(left)} kept as a conflict, to fail until --torchmem-update records it"
            self._add_list(title, "yellow", _entry_names(left))

    def add_baseline_changes(self, changes: BaselineChanges) -> None:
        add, directory = self._add_list, changes.directory
        statuses = {found.status for measured in self._own for found in measured.findings}
        if changes.update:
            add(f"wrote {_baselines(changes.written)} to {directory}", "bold")
            if changes.not_saved:
                add(f"left out {changes.not_saved}: only a test that passes is saved", "yellow")
        elif Status.NEW in statuses:
            add(f"new figures are not gated until --torchmem-update adds them to {directory}")
        elif any(measured.findings[0].status is Status.IMPROVED for measured in self._own):
            add("--torchmem-update locks the improvements in")

        if changes.prune:
            title = f"deleted {_baselines(len(changes.deleted), 'stale ')}"
            add(title, "bold", _entry_names(changes.deleted))
            for reason in sorted({unused.keep_reason for unused in changes.kept}):
                kept = _entry_names([one for one in changes.kept if one.keep_reason == reason])
                add(f"kept {len(kept)} not seen in this run: {reason}", "yellow", kept)
        elif changes.stale:
            title = f"{_baselines(len(changes.stale), 'stale ')}, which --torchmem-prune deletes"
            add(title, "red" if changes.strict else "yellow", _entry_names(changes.stale))
        self.lines += [(f"ERROR: {printable(error)}", "red") for error in changes.errors]

    def _add_list(self, title: str, style: _Style = None, names: Sequence[str] = ()) -> None:
        wrapped = textwrap.wrap(title, self._width, break_on_hyphens=False, break_long_words=False)
        shown = list(map(printable, names))
        if not self._verbose:
            shown = [shorten(name, self._width - 2) for name in shown[:_MAX_NAMES]]
        if more := len(names) - len(shown):
            shown.append(f"and {more} more; -v shows all")
        self.lines += [(text, style) for text in wrapped]
        self.lines += [(f"  {name}", None) for name in shown]

    def _has_failed(self, measured: MeasurementResult) -> bool:
        """Known only under ``--torchmem-against``, where the findings do not tell."""
        return (measured.file, measured.key.test) in self._failed

    def _style(self, measured: MeasurementResult, finding: Finding) -> _Style:
        if self._has_failed(measured):
            return "red"
        if finding.status.is_bad:
            return "yellow" if self._against else "red"
        return _STYLES.get(finding.status)

    def _explanation(self, measured: MeasurementResult) -> list[str]:
        """A test that passes has no failure to give the cause of a change since the revision."""
        if not self._against:
            return []
        texts = [f"cause: {cause}" for cause in self._against.of(measured).causes]
        if self._has_failed(measured):
            texts.append("the test did not pass")
        elif measured.findings[0].status.is_bad:
            texts.append("accepted: the test passes")
        return [
            line for text in texts for line in wrap(f"  {printable(text)}", self._width, "    ")
        ]

    def _label(self, measured: MeasurementResult) -> str:
        """The name of the test, with its file only if another file has a test of that name."""
        test, name, device = measured.key
        label = label_of(test, name) + " (predicted)" * is_predicted(device)
        if len(self._files_by_test[test]) > 1:
            label = f"{PurePosixPath(measured.file).with_suffix('')}::{label}"
        return printable(label)


def _layer_rows(measured: MeasurementResult) -> list[list[str]]:
    first, rows = measured.findings[0], []
    compared = first.status in (Status.REGRESSED, Status.IMPROVED, Status.UNCHANGED)
    for share in measured.layers:
        before = share.baseline if compared else None
        _, *amounts = cells_of(Finding(Status.UNCHANGED, first.figure, before, share.now))
        rows.append([f"- {share.label}", "", *amounts])
    return rows


def _variation_lines(label: str, variation: Variation) -> list[str]:
    rows = []
    for figure, (least, most) in variation.seen.items():
        if figure not in FLOP_PARTS:
            unit = unit_of(figure)
            limit = f"passes up to {unit.format(variation.limits[figure])}"
            rows.append([figure, " to ".join(unit.format_pair(least, most)), limit])
    title = f"{label}, at {printable(variation.place)}" if variation.place else label
    return [title, *(f"  {line}" for line in table(rows, "<><"))]


def _baselines(count: int, kind: str = "") -> str:
    return f"{count} {kind}baseline{'' if count == 1 else 's'}"


def _entry_names(entries: Sequence[UnusedEntry]) -> list[str]:
    return [f"{f}: {label_of(key.test, key.measurement)} on {key.device}" for f, key, _ in entries]
