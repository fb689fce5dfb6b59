"""The torchmem section that ends pytest's output."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

from pytest_torchmem.baselines.entries import is_predicted
from pytest_torchmem.baselines.pruning import UnusedEntry
from pytest_torchmem.checks.comparison import Finding, Status, is_flop_part
from pytest_torchmem.checks.results import BaselineChanges, ItemResult, MeasurementResult
from pytest_torchmem.checks.variation import Variation
from pytest_torchmem.figures import FLOP_PARTS, unit_of
from pytest_torchmem.reports.wording import cells_of, label_of, labels_by_note, status_counts
from pytest_torchmem.text.tables import printable, shorten, table, wrap

_MAX_MEASUREMENTS, _MAX_NOTES, _MAX_NAMES = 20, 5, 10
_HEADERS = ("test", "figure", "baseline", "now", "change")

_Style: TypeAlias = Literal["red", "green", "yellow", "cyan", "bold"] | None
_STYLES: dict[Status, _Style] = {Status.IMPROVED: "green", Status.NEW: "cyan"}


class Summary:
    """Each ``add_`` method appends one part to ``lines``. Unless ``verbose``, long ones are cut."""

    def __init__(self, results: Sequence[ItemResult], width: int, *, verbose: bool) -> None:
        self.lines: list[tuple[str, _Style]] = []
        self._results, self._width, self._verbose = results, width, verbose
        self._measurements = [measured for result in results for measured in result.measurements]
        self._measurements.sort(key=lambda one: (one.findings[0].order, one.file, one.key))
        self._files_by_test: dict[str, set[str]] = defaultdict(set)
        for measured in self._measurements:
            self._files_by_test[measured.key.test].add(measured.file)

    def add_measurements(self) -> None:
        """The table, worst first, then the notes and the count of each status."""
        counts = status_counts(measured.findings[0].status for measured in self._measurements)
        if not self._measurements:
            self.lines.append((counts, "yellow"))
            return
        shown = self._measurements[: None if self._verbose else _MAX_MEASUREMENTS]
        rows: list[tuple[list[str], _Style]] = []
        for measured in shown:
            findings = measured.findings
            if not self._verbose:
                main = [finding for finding in findings if not is_flop_part(finding, findings)]
                findings = main if len(rows) < _MAX_MEASUREMENTS else findings[:1]
            for index, finding in enumerate(findings):
                style = "red" if finding.status.is_bad else _STYLES.get(finding.status)
                rows.append((["" if index else self._label(measured), *cells_of(finding)], style))
                if self._verbose and not index:
                    rows += [(cells, None) for cells in _layer_rows(measured)]

        others = table([cells[1:] for cells, _ in rows], "<>>>", _HEADERS[1:])
        room = max(12, self._width - 2 - max(map(len, others)))
        cut = [[shorten(printable(cells[0]), room), *cells[1:]] for cells, _ in rows]
        header, *texts = table(cut, "<<>>>", _HEADERS)
        self.lines += [(header, "bold"), *zip(texts, (style for _, style in rows), strict=True)]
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

    def add_baseline_changes(self, changes: BaselineChanges) -> None:
        add, directory = self._add_list, changes.directory
        statuses = {found.status for measured in self._measurements for found in measured.findings}
        if changes.update:
            add(f"wrote {_baselines(changes.written)} to {directory}", "bold")
            if changes.not_saved:
                add(f"left out {changes.not_saved}: only a test that passes is saved", "yellow")
        elif Status.NEW in statuses:
            add(f"new figures are not gated until --torchmem-update adds them to {directory}")
        elif Status.IMPROVED in statuses:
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
