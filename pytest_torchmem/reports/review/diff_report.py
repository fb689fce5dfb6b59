"""``torchmem diff``, as text, Markdown or JSON. docs/review.md describes the JSON's keys."""

import html
import json
from collections import Counter
from typing import Any

from pytest_torchmem.baselines.entries import Entry, is_predicted
from pytest_torchmem.checks.blame import layer_shares
from pytest_torchmem.checks.comparison import Finding, is_flop_part
from pytest_torchmem.checks.report_details import ROWS_IN_JSON
from pytest_torchmem.figures import unit_of
from pytest_torchmem.git.repository import Revision
from pytest_torchmem.reports.markdown_text import MAX_BYTES, backticks_for, code_span
from pytest_torchmem.reports.truncation import Section, truncate
from pytest_torchmem.reports.wording import cells_of, label_of
from pytest_torchmem.review.differences import BaselineDiff, ChangeKind, EntryChange
from pytest_torchmem.review.snapshots import Place
from pytest_torchmem.text.layer_names import told_apart
from pytest_torchmem.text.tables import printable, shorten, table

_VERSION = 1
_LAYERS, _REMARKS = 6, 8
_LAYER_WIDTH, _LONGEST_NAME, _LONGEST_CAUSE = 52, 160, 240
_WORDS = {kind: kind.name.lower() for kind in ChangeKind} | {
    ChangeKind.CONFLICT: "in conflict",
    ChangeKind.LOST: "lost a figure",
}
_HEADER = "| Status | Test | Figure | Old | New | Change | Cause |\n|---|---|---|--:|--:|--:|---|\n"


def as_text(diff: BaselineDiff) -> str:
    paragraphs = [[f"From {diff.old} to {diff.new or 'the working tree'}: {_counts(diff)}"]]
    for change in diff.changes:
        rows = list(map(_cells, _findings(change)))
        figures = table(rows, "<>>>", ["figure", "old", "new", "change"]) if rows else []
        if not (change.old and change.new):
            figures = table([[row[0], row[2 if change.new else 1]] for row in rows], "<>")
        body = [*_origin(change), *change.causes, *figures, *_details(change)]
        title = f"{_WORDS[change.kind]}: {entry_label(change.test_id, change.place)}"
        paragraphs.append([title, *(f"  {line}" for line in body)])
    paragraphs.append([f"note: {note}" for note in diff.notes])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines) + "\n"


def as_markdown(diff: BaselineDiff) -> str:
    old, new = (code_span(str(one), _LONGEST_NAME) for one in (diff.old, diff.new))
    opening = f"## torchmem: {_counts(diff)}\n\n"
    opening += f"The baselines from {old} to {new if diff.new else 'the working tree'}.\n\n"
    errors, notes = (
        [f"- {code_span(text, 4 * _LONGEST_NAME)}\n" for text in texts]
        for texts in (diff.errors, diff.notes)
    )
    sections = [
        Section("errors", "**Not compared:**\n\n", errors, "\n"),
        Section("changed entries", _HEADER, list(map(_rows, diff.changes)), "\n"),
        Section("breakdowns by layer", "", list(filter(None, map(_folded, diff.changes))), ""),
        Section("notes", "Notes:\n\n", notes, "\n"),
    ]
    text = truncate(opening, sections, MAX_BYTES).rstrip() + "\n"
    return text.replace("The HTML and JSON reports have them.", "The other formats have them.", 1)


def as_json(diff: BaselineDiff) -> str:
    counts = Counter(change.kind for change in diff.changes)
    by_name = {kind.name.lower(): counts[kind] for kind in ChangeKind}
    document = {
        "torchmem_diff": _VERSION,
        "old": _revision(diff.old),
        "new": diff.new and _revision(diff.new),
        "counts": by_name | {"unchanged": diff.unchanged},
        "entries": list(map(_fields, diff.changes)),
        "errors": diff.errors,
        "notes": diff.notes,
    }
    return json.dumps(document, indent=1) + "\n"


def entry_label(test_id: str, place: Place) -> str:
    _, name, device = place.key
    where = f" on {device}" + " (predicted)" * is_predicted(device)
    return label_of(test_id, name) + where * (device != "cpu")


def _counts(diff: BaselineDiff) -> str:
    kinds = Counter(change.kind for change in diff.changes)
    counts = {_WORDS[kind]: count for kind, count in kinds.items()} | {"unchanged": diff.unchanged}
    counts[f"file{'s' * (len(diff.errors) > 1)} not compared"] = len(diff.errors)
    return ", ".join(f"{count} {word}" for word, count in counts.items() if count) or "no entries"


def _findings(change: EntryChange) -> list[Finding]:
    return [one for one in change.findings if not is_flop_part(one, change.findings)]


def _cells(finding: Finding) -> list[str]:
    figure, old, new, change = cells_of(finding)
    if not (finding.of_degree or finding.expected is None or finding.now is None):
        old, new = unit_of(figure).format_pair(finding.expected, finding.now)
    return [figure, old, new, change]


def _origin(change: EntryChange) -> list[str]:
    if not change.moved_from:
        return []
    place, test_id = change.moved_from
    return [f"moved from {entry_label(test_id, place)}"]


def _details(change: EntryChange) -> list[str]:
    lines = []
    if change.figure and any(share.layer is not None for share in change.layers):
        unit, shown = unit_of(change.figure), change.layers[:_LAYERS]
        labels = told_apart([share.label for share in shown], _LAYER_WIDTH)
        rows = [
            [label, *unit.format_pair(share.baseline, share.now), unit.format_change(share.change)]
            for label, share in zip(labels, shown, strict=True)
        ]
        lines = table(rows, "<>>>", [f"{change.figure}, by layer", "old", "new", "change"])
        if rest := change.layers[_LAYERS:]:
            total = unit.format_change(sum(share.change for share in rest))
            lines.append(f"and {len(rest)} more, {total} in all")
    also = "also: " * bool(change.findings or change.causes)
    lines += [also + text for text in change.remarks[:_REMARKS]]
    if more := len(change.remarks[_REMARKS:]):
        lines.append(f"and {more} more differences")
    return lines


def _rows(change: EntryChange) -> str:
    word = _WORDS[change.kind]
    findings = _findings(change)
    if not (change.old and change.new):
        findings = [one for one in findings if one.figure == "peak"]
    causes = [*_origin(change), *change.causes] or change.remarks[:2]
    status = f"**{word}**" if change.kind <= ChangeKind.REMOVED else word
    name = code_span(entry_label(change.test_id, change.place), _LONGEST_NAME)
    cause = "; ".join(code_span(text, _LONGEST_CAUSE) for text in causes)
    rows = []
    for figure, *amounts in list(map(_cells, findings)) or [[""] * 4]:
        amounts[-1] *= bool(change.old and change.new)
        # Otherwise a narrow column would break the line between a number and its unit.
        cells = [status, name, figure, *(a.replace(" ", "\N{NO-BREAK SPACE}") for a in amounts)]
        rows.append("| " + " | ".join(c.replace("|", r"\|") for c in (*cells, cause)) + " |\n")
        status = name = cause = ""
    return "".join(rows)


def _folded(change: EntryChange) -> str:
    if not (text := "\n".join(shorten(printable(one), 600) for one in _details(change))):
        return ""
    name = shorten(printable(entry_label(change.test_id, change.place)), _LONGEST_NAME)
    fence = backticks_for(text, 3)
    return (
        f"<details><summary>Details of <code>{html.escape(name)}</code></summary>\n\n"
        f"{fence}text\n{text}\n{fence}\n\n</details>\n\n"
    )


def _revision(revision: Revision) -> dict[str, str]:
    return {"revision": revision.name, "commit": revision.commit}


def _place(place: Place, test_id: str) -> dict[str, str]:
    _, name, device = place.key
    return {"file": place.file, "test": test_id, "name": name, "device": device}


def _side(entry: Entry) -> dict[str, Any]:
    return {key: getattr(entry, key) for key in ("figures", "degrees", "ranges", "conflict")}


def _fields(change: EntryChange) -> dict[str, Any]:
    shares = []
    if change.figure and change.new:
        shares = layer_shares(change.figure, change.old, change.new)
        shares.sort(key=lambda share: -abs(share.change))
    return _place(change.place, change.test_id) | {
        "status": change.kind.name.lower(),
        "moved_from": change.moved_from and _place(*change.moved_from),
        "old": change.old and _side(change.old),
        "new": change.new and _side(change.new),
        "findings": [
            {"figure": one.figure, "old": one.expected, "new": one.now, "of_degree": one.of_degree}
            for one in change.findings
        ],
        "causes": change.causes,
        "remarks": change.remarks,
        "layers": [
            {"layer": one.layer, "figure": change.figure, "old": one.baseline, "new": one.now}
            for one in shares[:ROWS_IN_JSON]
        ],
        "more_layers": len(shares[ROWS_IN_JSON:]),
    }
