"""The text of a baseline file. Every later release must still read what this one writes."""

import gc
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pytest_torchmem.baselines.entries import Entry, EntryKey, FirstCall, LayerEntry
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.figures import IN_BASELINES, PER_LAYER
from pytest_torchmem.text.suggestions import suggest

VERSION = 2
"""It adds the keys of repeated runs. A file that has none is written as version 1."""
VERSION_KEY = "format_version"
MAX_BYTES = 256 * 2**20

_MAX_LEVELS = 32
_TOO_DEEP = f"nested deeper than the limit of {_MAX_LEVELS} levels"
_LEVEL_OF_SETTINGS = 8
_LARGEST_NUMBER = 10**30
# File, test, measurement, device, section, and then one figure or layer a line.
_LEVELS_SPREAD_OUT = 6
_REMEDY = "Mend the file, restore it from version control, or delete it and run --torchmem-update."
_ENTRY_KEYS = ("automatic", "environment", "figures", "first_call", "layers", "ranges", "runs")
_LAYER_KEYS = frozenset(("class", "settings", "calls", *PER_LAYER))
_CONTAINERS = frozenset((dict, list))

_TEXT = r'"[^"\\]*(?:\\.[^"\\]*)*"'
# Up to the first key of the first entry, in any order of keys and with any spacing.
_OPENING = re.compile(
    rf'\s*\{{(?:\s*"(?:{VERSION_KEY}|test_file)"\s*:\s*(?:\d+|{_TEXT})\s*,){{0,2}}\s*"tests"\s*:'
    rf'(?:\s*\{{\s*{_TEXT}\s*:){{3}}\s*\{{\s*"(?:{"|".join(_ENTRY_KEYS)})"'
)
_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_encode = json.JSONEncoder(sort_keys=True).encode


class BaselineFile(NamedTuple):
    entries: Mapping[EntryKey, Entry]
    test_file: str | None = None
    """From the root directory. Only a file that names it can be known to have lost its tests."""


def dumps(contents: BaselineFile) -> str:
    tests: dict[str, Any] = {}
    for key, entry in contents.entries.items():
        tests.setdefault(key.test, {}).setdefault(key.measurement, {})[key.device] = {
            "environment": entry.environment,
            "figures": entry.figures,
            "layers": {
                name: {"class": row.class_name, **row.amounts}
                | ({"settings": row.settings} if row.settings else {})
                for name, row in entry.layers.items()
            },
        } | _optional_keys(entry)
    version = 2 if any(entry.runs > 1 for entry in contents.entries.values()) else 1
    origin = {"test_file": contents.test_file} if contents.test_file else {}
    return _lay_out({VERSION_KEY: version, **origin, "tests": tests}, 0) + "\n"


def _optional_keys(entry: Entry) -> dict[str, object]:
    keys = {
        "automatic": entry.automatic,
        "runs": entry.runs > 1 and entry.runs,
        "ranges": entry.ranges,
        "first_call": entry.first_call and entry.first_call._asdict(),
    }
    return {key: value for key, value in keys.items() if value}


def _lay_out(value: object, level: int) -> str:
    if level == _LEVELS_SPREAD_OUT or not isinstance(value, dict) or not value:
        return _encode(value)
    lines = [f"{_encode(key)}: {_lay_out(value[key], level + 1)}" for key in sorted(value)]
    indent = "\n" + "  " * level
    return f"{{{indent}  " + f",{indent}  ".join(lines) + f"{indent}}}"


def names_a_version(text: str) -> bool:
    return f'"{VERSION_KEY}"' in text


def check_ends(head: str, tail: str) -> None:
    """Refuses a large file by its two ends: parsing other JSON can take gigabytes."""
    if version := re.match(rf'\s*\{{\s*"{VERSION_KEY}"\s*:\s*(\d{{1,9}})', head):
        _refuse_newer(int(version[1]))
    if not _OPENING.match(head):
        problem = _merge_conflict(head) or "it does not begin like a baseline file"
        raise BaselineError(f"{problem}. {_REMEDY}")
    if not tail.rstrip().endswith("}"):
        raise BaselineError(f"it is cut short, or has other text at its end. {_REMEDY}")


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
    document = _mapping(value, "the file")
    _refuse_newer(version := document.get(VERSION_KEY))
    if type(version) is not int or version < 1:
        raise _wrong(VERSION_KEY, "1 or 2", version)
    _mapping(document, "the file", (VERSION_KEY, "test_file", "tests"))
    entries = {
        EntryKey(test, name, device): _entry(entry, f"{test} > {name} > {device}")
        for test, measurements in _mapping(document.get("tests"), "tests").items()
        for name, devices in _mapping(measurements, test).items()
        for device, entry in _mapping(devices, f"{test} > {name}").items()
    }
    return BaselineFile(entries, _text(document.get("test_file", ""), "test_file") or None)


def _refuse_newer(version: object) -> None:
    if type(version) is int and version > VERSION:
        raise BaselineError(
            f"it has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade pytest-torchmem."
        )


def _merge_conflict(text: str, near: int = 0) -> str:
    if marker := _CONFLICT.search(text, max(0, near - 2**20), near + 2**20):
        line = text.count("\n", 0, marker.start()) + 1
        return f"line {line}: an unresolved merge conflict"
    return ""


def _parse(data: bytes | str) -> object:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        conflict = _merge_conflict(error.doc, error.pos)
        problem = conflict or f"line {error.lineno}: not JSON ({error.msg})"
    except RecursionError:
        problem = f"it is {_TOO_DEEP}"
    except ValueError as error:
        problem = f"not readable as JSON ({error})"
    raise BaselineError(f"{problem}. {_REMEDY}")


def _entry(value: object, place: str) -> Entry:
    entry = _mapping(value, place, _ENTRY_KEYS)
    figures = _mapping(entry.get("figures"), f"{place} > figures", IN_BASELINES)
    ranges = _mapping(entry.get("ranges", {}), f"{place} > ranges", IN_BASELINES)
    has_first_call = "first_call" in entry
    if not figures:
        raise _wrong(f"{place} > figures", "at least one figure", figures)
    layers = _mapping(entry.get("layers", {}), f"{place} > layers")
    environment = _mapping(entry.get("environment", {}), f"{place} > environment")
    automatic = entry.get("automatic", False)
    if not isinstance(automatic, bool):
        raise _wrong(f"{place} > automatic", "true or false", automatic)
    return Entry(
        {name: _integer(n, f"{place} > {name}", least=0) for name, n in figures.items()},
        {name: _layer(row, place, name) for name, row in layers.items()},
        {name: _text(text, f"{place} > {name}") for name, text in environment.items()},
        automatic,
        _integer(entry.get("runs"), f"{place} > runs", least=2) if ranges or has_first_call else 1,
        {name: _range(ends, f"{place} > ranges > {name}") for name, ends in ranges.items()},
        _first_call(entry["first_call"], f"{place} > first_call") if has_first_call else None,
    )


def _range(value: object, place: str) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise _wrong(place, "the least and the most that is allowed", value)
    low = _integer(value[0], f"{place} > its first number", least=0)
    return low, _integer(value[1], f"{place} > its second number", least=max(low, 1))


def _first_call(value: object, place: str) -> FirstCall:
    call = _mapping(value, place, ("extra", "figure", "lines"))
    if (figure := call.get("figure")) not in PER_LAYER:
        raise _wrong(f"{place} > figure", "a figure that is known by line", figure)
    lines = _mapping(call.get("lines"), f"{place} > lines")
    extra = _mapping(call.get("extra"), f"{place} > extra", IN_BASELINES)
    if not lines:
        raise _wrong(f"{place} > lines", "at least one line", lines)
    for name, amount in (*lines.items(), *extra.items()):
        _integer(amount, f"{place} > {name}", least=1)
    return FirstCall(str(figure), lines, extra)


def _layer(row: Any, entry_place: str, name: str) -> LayerEntry:
    """Layers are most of a file, so a sound one is taken as it is, without naming its places."""
    if type(row) is not dict or not row.keys() <= _LAYER_KEYS:
        _mapping(row, f"{entry_place} > layer {name!r}", sorted(_LAYER_KEYS))
    class_name, settings = row.pop("class", None), row.pop("settings", {})
    if not (type(class_name) is str and type(settings) is dict and _are_plain(settings, row)):
        place = f"{entry_place} > layer {name!r}"
        _text(class_name, f"{place} > class")
        for key, setting in _mapping(settings, f"{place} > settings").items():
            _check_setting(setting, f"{place} > {key}", level=_LEVEL_OF_SETTINGS + 1)
        for key, amount in row.items():
            _integer(amount, f"{place} > {key}")
    return LayerEntry(class_name, settings, row)


def _are_plain(settings: dict[str, object], amounts: dict[str, object]) -> bool:
    for amount in amounts.values():
        if type(amount) is not int or abs(amount) > _LARGEST_NUMBER:
            return False
    for setting in settings.values():
        if type(setting) is dict or (
            type(setting) is list and not _CONTAINERS.isdisjoint(map(type, setting))
        ):
            return False
    return True


def _check_setting(value: object, place: str, level: int) -> None:
    if isinstance(value, dict):
        raise _wrong(place, "a plain value or a list", value)
    if isinstance(value, list):
        if level > _MAX_LEVELS:
            raise BaselineError(f"{place} is {_TOO_DEEP}. {_REMEDY}")
        for part in value:
            _check_setting(part, place, level + 1)


def _mapping(value: object, place: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(place, "an object", value)
    # A key that we ignored would go unchecked, and be lost at the next update.
    for key in value:
        if keys is not None and key not in keys:
            raise BaselineError(f"{place} has the unknown key {key!r}. {suggest(key, keys)}")
    return value


def _integer(value: object, place: str, least: int | None = None) -> int:
    if type(value) is not int or (least is not None and value < least):
        bound = "" if least is None else f", {least} or more"
        raise _wrong(place, f"a whole number{bound}", value)
    if abs(value) > _LARGEST_NUMBER:
        raise _wrong(place, f"at most {_LARGEST_NUMBER:.0e}", value)
    return value


def _text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise _wrong(place, "a text", value)
    return value


def _wrong(place: str, expected: str, value: object) -> BaselineError:
    if value and isinstance(value, list | dict):
        found = "a list" if isinstance(value, list) else "an object"
    else:
        found = "missing" if value is None else json.dumps(value)[:40]
    return BaselineError(f"{place} should be {expected}, but is {found}. {_REMEDY}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BaselineError(f"{key!r} appears twice, perhaps after a merge. {_REMEDY}")
    return result
