"""Recovers both sides' entries from a file in which git has left its conflict markers."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_torchmem.baselines import file_format
from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.entry_format import entry_from
from pytest_torchmem.baselines.file_format import BaselineFile, MergeConflictError
from pytest_torchmem.baselines.merging import merge_files
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.git.errors import GitError
from pytest_torchmem.git.repository import Repository

_MARKER = re.compile(r"(<{7,}|\|{7,}|={7,}|>{7,})(?:\s.*)?")
# What may follow each marker. A space is the text between two conflicts.
_NEXT = {" ": "<", "<": "|=", "|": "=", "=": ">"}
_BASE, _OURS, _THEIRS = 1, 2, 3
_EXPLANATIONS = ("layers", "by_layer", "by_line")
_NOTHING = BaselineFile({})
_BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


class _JsonObject(dict[str, Any]):
    """A JSON object whose keys may repeat, since git merges by line."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def mended(path: Path, conflict: MergeConflictError) -> BaselineFile:
    """Has every entry that the text has. One on which the sides differ is marked as a conflict."""
    lines = _lines_in(path.read_bytes())
    try:
        sides = _sides_of(lines)
        stages = _stages_of(path, {line for side in sides for line in side})
        try:
            ours, theirs = map(_contents_of, sides)
        except BaselineError:
            if stages is None:
                raise
            ours, theirs = stages[1:]
    except BaselineError as error:
        raise BaselineError(
            f"line {conflict.line}: an unresolved merge conflict. Mend the file by hand, or take "
            "one side with `git checkout --ours FILE` and update all its tests. --torchmem-update "
            f"cannot be sure of both sides: {str(error).partition('. ')[0].rstrip('.')}."
        ) from None
    if stages is None:
        return merge_files(_NOTHING, ours, theirs)
    # git has merged the lines outside the markers, so only the stages have each side as it was.
    base, *whole = stages
    merged = merge_files(base, *whole)
    shown = {**ours.entries, **theirs.entries}
    deleted = {key: entry for side in whole for key, entry in side.entries.items() if key in shown}
    return merged._replace(entries={**deleted, **merged.entries})


def _lines_in(data: bytes) -> list[str]:
    # A side's byte-order mark may have ended up below a marker.
    text = data.decode(json.detect_encoding(data), "surrogateescape")
    return [line.lstrip(_BOM).rstrip() for line in text.split("\n")]


def _sides_of(lines: Iterable[str]) -> tuple[list[str], list[str]]:
    """Ours and theirs. The base is of no use: zdiff3 shows it with lines that it never had."""
    ours, theirs, part, size = [], [], " ", 0
    for number, line in enumerate(lines, start=1):
        found = _MARKER.fullmatch(line)
        marker = found[1] if found else ""
        # A base that is itself a merge has markers of its own, which are longer.
        if marker and not (part == "|" and len(marker) != size):
            if marker[0] not in _NEXT[part] or (part != " " and len(marker) != size):
                raise BaselineError(f"the marker in line {number} is out of place")
            part, size = marker[0].replace(">", " "), len(marker)
        elif bare := _without_comma(line):
            ours += [bare] * (part in " <")
            theirs += [bare] * (part in " =")
    if part != " ":
        raise BaselineError("the last conflict has no closing marker")
    return ours, theirs


def _without_comma(line: str) -> str:
    return line.strip().removesuffix(",")


def _stages_of(path: Path, lines: set[str]) -> list[BaselineFile] | None:
    """The base, ours and theirs, if git still has them and nothing was typed into the file."""
    with suppress(GitError, BaselineError, ValueError):
        repository = Repository((path := path.resolve()).parent)
        stages = repository.stages_of(path.relative_to(repository.top).as_posix())
        known = {_without_comma(line) for data in stages.values() for line in _lines_in(data)}
        if stages.keys() >= {_OURS, _THEIRS} and lines <= known:
            base = _NOTHING
            with suppress(BaselineError):
                base = file_format.loads(stages.get(_BASE, b""))
            return [base, file_format.loads(stages[_OURS]), file_format.loads(stages[_THEIRS])]
    return None


def _contents_of(lines: list[str]) -> BaselineFile:
    """Which lines end in a comma depends on the side, so they are all put in anew."""
    text = "".join(
        line + ("\n" if line[-1] in "{[:" or after[0] in "}]{:" else ",\n")
        for line, after in zip(lines, [*lines[1:], "}"], strict=False)
    )
    try:
        document = json.loads(text.encode(), object_pairs_hook=_JsonObject)
    except (ValueError, RecursionError):
        raise BaselineError("one of them is not JSON") from None
    entries: dict[EntryKey, Entry] = {}
    for place, value in _values_under([((), document)], levels=4):
        key = EntryKey(*place[1:])
        entry = _entry_of(value, " > ".join(key))
        entries[key] = entry._replace(conflict=True) if entries.get(key, entry) != entry else entry
    rest = file_format.loads(json.dumps({**document, "tests": {}}))
    return rest._replace(entries=entries)


def _values_under(
    found: list[tuple[tuple[str, ...], Any]], levels: int
) -> list[tuple[tuple[str, ...], Any]]:
    """Goes down from the file through ``tests``, and keeps both values of a test that repeats."""
    for _ in range(levels):
        if not all(isinstance(value, _JsonObject) for _, value in found):
            raise BaselineError("one of them is not laid out as a baseline file")
        # Two entries look much alike, so git may have put a measurement under the wrong test.
        if any(len(place) > 1 and len(value) < len(value.pairs) for place, value in found):
            raise BaselineError("git has mixed up the measurements of two tests")
        found = [
            ((*place, key), inner)
            for place, value in found
            for key, inner in value.pairs
            if place or key == "tests"
        ]
    return found


def _entry_of(value: object, place: str) -> Entry:
    """Lines that git took from both sides may contradict each other. Then the figures are kept."""
    plain = json.dumps(value)
    try:
        entry = entry_from(json.loads(plain), place)
    except BaselineError:
        if not isinstance(value, Mapping):
            raise
        rest = {key: one for key, one in json.loads(plain).items() if key not in _EXPLANATIONS}
        return entry_from(rest, place)._replace(conflict=True)
    return entry._replace(conflict=True) if _repeats_a_key(value) else entry


def _repeats_a_key(value: object) -> bool:
    if not isinstance(value, _JsonObject):
        return False
    return len(value) < len(value.pairs) or any(map(_repeats_a_key, value.values()))
