"""The text of a baseline file. Every later release must still read what this one writes."""

import gc
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.entry_format import (
    ENTRY_KEYS,
    MAX_LAYERS,
    TOO_MANY_LAYERS,
    count_layers,
    entry_from,
    values_of,
)
from pytest_torchmem.baselines.json_values import REMEDY, TOO_DEEP, as_object, as_text, wrong_value
from pytest_torchmem.errors import BaselineError

VERSION = 3
VERSION_KEY = "format_version"
MAX_BYTES = 256 * 2**20

# File, test, measurement, device, section, and then one figure or layer a line.
_LEVELS_SPREAD_OUT = 6
# What is compared comes first, and what explains it after.
_LEVEL_OF_ENTRIES, _LAST_KEYS = 4, ("by_layer", "by_line")

_TEXT = r'"[^"\\]*(?:\\.[^"\\]*)*"'
# Up to the first key of the first entry, in any order of keys and with any spacing.
_OPENING = re.compile(
    rf'\s*\{{(?:\s*"(?:{VERSION_KEY}|test_file)"\s*:\s*(?:\d+|{_TEXT})\s*,){{0,2}}\s*"tests"\s*:'
    rf'(?:\s*\{{\s*{_TEXT}\s*:){{3}}\s*\{{\s*"(?:{"|".join(ENTRY_KEYS)})"'
)
_CONFLICT = re.compile(r"^(<{7}|\|{7}|={7}|>{7})", re.MULTILINE)
_encode = json.JSONEncoder(sort_keys=True).encode


class BaselineFile(NamedTuple):
    entries: Mapping[EntryKey, Entry]
    test_file: str | None = None
    """From the root directory. Only a file that names it can be known to have lost its tests."""


class MergeConflictError(BaselineError):
    """A baseline file has git's conflict markers."""

    def __init__(self, line: int) -> None:
        super().__init__(
            f"line {line}: an unresolved merge conflict. Mend the file with pytest "
            "--torchmem-update, which keeps the entries of both sides."
        )
        self.line = line


def dumps(contents: BaselineFile) -> str:
    tests: dict[str, Any] = {}
    if sum(len(entry.layers) for entry in contents.entries.values()) > MAX_LAYERS:
        raise BaselineError(TOO_MANY_LAYERS)
    for key, entry in contents.entries.items():
        devices = tests.setdefault(key.test, {}).setdefault(key.measurement, {})
        devices[key.device] = values_of(entry)
    origin = {"test_file": contents.test_file} if contents.test_file else {}
    return _lay_out({VERSION_KEY: VERSION, **origin, "tests": tests}, 0) + "\n"


def _lay_out(value: object, level: int) -> str:
    if level == _LEVELS_SPREAD_OUT or not isinstance(value, dict) or not value:
        return _encode(value)
    keys = sorted(value, key=lambda key: (level == _LEVEL_OF_ENTRIES and key in _LAST_KEYS, key))
    lines = [f"{_encode(key)}: {_lay_out(value[key], level + 1)}" for key in keys]
    indent = "\n" + "  " * level
    return f"{{{indent}  " + f",{indent}  ".join(lines) + f"{indent}}}"


def names_a_version(text: str) -> bool:
    return f'"{VERSION_KEY}"' in text


def check_ends(head: str, tail: str) -> None:
    """Refuses a large file by its two ends: parsing other JSON can take gigabytes."""
    if version := re.match(rf'\s*\{{\s*"{VERSION_KEY}"\s*:\s*(\d{{1,9}})', head):
        _refuse_newer(int(version[1]))
    if not _OPENING.match(head):
        _refuse_conflict(head)
        raise BaselineError(f"it does not begin like a baseline file. {REMEDY}")
    if not (tail.rstrip().endswith("}") or _CONFLICT.search(tail)):
        raise BaselineError(f"it is cut short, or has other text at its end. {REMEDY}")


def loads(data: bytes | str) -> BaselineFile:
    # Nothing here makes a cycle, and searching a large file's objects for one doubles the time.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return _contents(_parse(data))
    finally:
        if was_enabled:
            gc.enable()


def _contents(value: object) -> BaselineFile:
    document = as_object(value, "the file")
    _refuse_newer(version := document.get(VERSION_KEY))
    if type(version) is not int or version < 1:
        raise wrong_value(VERSION_KEY, "1, 2 or 3", version)
    as_object(document, "the file", (VERSION_KEY, "test_file", "tests"))
    values = {
        EntryKey(test, name, device): entry
        for test, measurements in as_object(document.get("tests"), "tests").items()
        for name, devices in as_object(measurements, test).items()
        for device, entry in as_object(devices, f"{test} > {name}").items()
    }
    if sum(count_layers(entry, " > ".join(key)) for key, entry in values.items()) > MAX_LAYERS:
        raise BaselineError(TOO_MANY_LAYERS)
    entries = {key: entry_from(entry, " > ".join(key)) for key, entry in values.items()}
    return BaselineFile(entries, as_text(document.get("test_file", ""), "test_file") or None)


def _refuse_newer(version: object) -> None:
    if type(version) is int and version > VERSION:
        raise BaselineError(
            f"it has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade pytest-torchmem."
        )


def _refuse_conflict(text: str, near: int | None = None) -> None:
    start, end = (0, len(text)) if near is None else (max(0, near - 2**20), near + 2**20)
    if marker := _CONFLICT.search(text, start, end):
        raise MergeConflictError(text.count("\n", 0, marker.start()) + 1) from None


def _parse(data: bytes | str) -> object:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        _refuse_conflict(error.doc, error.pos)
        problem = f"line {error.lineno}: not JSON ({error.msg})"
    except BaselineError:
        # A key that git has repeated may come before its first marker.
        _refuse_conflict(data if isinstance(data, str) else data.decode("latin-1"))
        raise
    except RecursionError:
        problem = f"it is {TOO_DEEP}"
    except ValueError as error:
        problem = f"not readable as JSON ({error})"
    raise BaselineError(f"{problem}. {REMEDY}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BaselineError(f"{key!r} appears twice, perhaps after a merge. {REMEDY}")
    return result
