"""The table at the end of a run."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, TypeAlias

from pytest_torchmem.baselines.entries import is_predicted
from pytest_torchmem.checks.comparison import Finding, Status, is_flop_part
from pytest_torchmem.checks.results import MeasurementResult
from pytest_torchmem.notes import with_code
from pytest_torchmem.reports.wording import cells_of, label_of, status_counts
from pytest_torchmem.text.tables import printable, shorten, table, wrap

_MEASUREMENTS = 20
_NOTES = 5
_HEADERS = ("test", "figure", "baseline", "now", "change")

Style: TypeAlias = Literal["red", "green", "yellow", "cyan", "bold"] | None


class TerminalLine(NamedTuple):
    text: str
    style: Style = None


def summarize(
    measurements: Sequence[MeasurementResult], width: int, *, verbose: bool
) -> list[TerminalLine]:
    """Worst first. Without ``verbose``: one figure each beyond the first few, and no layers."""
    if not measurements:
        return [TerminalLine(status_counts(()), "yellow")]
    ranked = sorted(measurements, key=lambda o: (o.findings[0].order, o.file, o.key))
    shown = ranked if verbose else ranked[:_MEASUREMENTS]
    labels = _labels(ranked)
    rows: list[tuple[list[str], Style]] = []
    for measured, label in zip(shown, labels, strict=False):
        findings = measured.findings if verbose else _main_findings(measured.findings, len(rows))
        for index, finding in enumerate(findings):
            rows.append((["" if index else label, *cells_of(finding)], _style(finding)))
            if verbose and not index:
                rows += [(cells, None) for cells in _layer_rows(measured)]

    others = table([cells[1:] for cells, _ in rows], "<>>>", _HEADERS[1:])
    room = max(12, width - 2 - max(map(len, others)))
    cut = [[shorten(printable(cells[0]), room), *cells[1:]] for cells, _ in rows]
    header, *texts = table(cut, "<<>>>", _HEADERS)
    lines = [TerminalLine(header, "bold")]
    lines += [TerminalLine(text, style) for text, (_, style) in zip(texts, rows, strict=True)]
    if len(shown) < len(ranked):
        lines.append(
            TerminalLine(f"and {len(ranked) - len(shown)} more; -v shows all, with their layers")
        )
    counts_text = status_counts(measured.findings[0].status for measured in ranked)
    return [
        *lines,
        *summarize_notes(ranked, width, verbose=verbose),
        *(TerminalLine(text, "bold") for text in wrap(counts_text, width)),
    ]


def summarize_notes(
    measurements: Sequence[MeasurementResult], width: int, *, verbose: bool
) -> list[TerminalLine]:
    """Each note once, with the tests that it is about."""
    about: dict[str, list[str]] = defaultdict(list)
    for measured, label in zip(measurements, _labels(measurements), strict=True):
        for note in measured.notes:
            about[with_code(note)].append(printable(label))
    texts = []
    for text in sorted(about)[: None if verbose else _NOTES]:
        labels = sorted(about[text])
        who = ", ".join(labels) if verbose or len(labels) < 3 else ""
        who = who or f"{labels[0]} and {len(labels) - 1} others"
        texts += wrap(f"note on {who}: {text}", width, indent="  ")
    if not verbose and len(about) > _NOTES:
        texts.append(f"and {len(about) - _NOTES} more notes; -v shows all")
    return [TerminalLine(text, "yellow") for text in texts]


def _labels(measurements: Sequence[MeasurementResult]) -> list[str]:
    """The shortest name that tells each test from its namesakes in other files."""
    files: dict[str, set[str]] = defaultdict(set)
    for measured in measurements:
        files[measured.key.test].add(measured.file)
    labels = []
    for measured in measurements:
        test, name, device = measured.key
        module = f"{PurePosixPath(measured.file).with_suffix('')}::" if len(files[test]) > 1 else ""
        label = module + label_of(test, name)
        labels.append(f"{label} (predicted)" if is_predicted(device) else label)
    return labels


def _main_findings(findings: list[Finding], rows_so_far: int) -> list[Finding]:
    if rows_so_far >= _MEASUREMENTS:
        return findings[:1]
    return [finding for finding in findings if not is_flop_part(finding, findings)]


def _layer_rows(measured: MeasurementResult) -> list[list[str]]:
    first = measured.findings[0]
    compared = first.status in (Status.REGRESSED, Status.IMPROVED, Status.UNCHANGED)
    rows = []
    for part in measured.layers:
        finding = Finding(
            Status.UNCHANGED, first.figure, part.baseline if compared else None, part.now
        )
        rows.append([f"- {part.label}", "", *cells_of(finding)[1:]])
    return rows


def _style(finding: Finding) -> Style:
    if finding.status.is_bad:
        return "red"
    if finding.status is Status.IMPROVED:
        return "green"
    return "cyan" if finding.status is Status.NEW else None
