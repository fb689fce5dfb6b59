"""The text of a baseline file. Every later release must still read what this one writes."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pytest_torchmem.baselines.entries import Entry, EntryKey, LayerEntry
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.figures import IN_BASELINES, PER_LAYER
from pytest_torchmem.text.suggestions import suggest

VERSION = 1
VERSION_KEY = "format_version"
MAX_BYTES = 256 * 2**20

_MAX_LEVELS = 32
_TOO_DEEP = f"nested deeper than the limit of {_MAX_LEVELS} levels"
_LEVEL_OF_SETTINGS = 8
_LARGEST_NUMBER = 10**30
# File, test, measurement, device, section, and then one figure or layer a line.
_LEVELS_SPREAD_OUT = 6
_REMEDY = "Mend the file, restore it from version control, or delete it and run --torchmem-update."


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
        } | ({"automatic": True} if entry.automatic else {})
    origin = {"test_file": contents.test_file} if contents.test_file else {}
    return _lay_out({VERSION_KEY: VERSION, **origin, "tests": tests}, 0) + "\n"


def _lay_out(value: object, level: int) -> str:
    if level == _LEVELS_SPREAD_OUT or not isinstance(value, dict) or not value:
        return json.dumps(value, sort_keys=True)
    lines = [f"{json.dumps(key)}: {_lay_out(value[key], level + 1)}" for key in sorted(value)]
    indent = "\n" + "  " * level
    return f"{{{indent}  " + f",{indent}  ".join(lines) + f"{indent}}}"


def loads(data: bytes | str) -> BaselineFile:
    document = _mapping(_parse(data), "the file")
    version = document.get(VERSION_KEY)
    if type(version) is int and version > VERSION:
        raise BaselineError(
            f"it has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade pytest-torchmem."
        )
    if type(version) is not int or version != VERSION:
        raise _wrong(VERSION_KEY, f"{VERSION}", version)
    _mapping(document, "the file", (VERSION_KEY, "test_file", "tests"))
    entries = {
        EntryKey(test, name, device): _entry(entry, f"{test} > {name} > {device}")
        for test, measurements in _mapping(document.get("tests"), "tests").items()
        for name, devices in _mapping(measurements, test).items()
        for device, entry in _mapping(devices, f"{test} > {name}").items()
    }
    return BaselineFile(entries, _text(document.get("test_file", ""), "test_file") or None)


def _parse(data: bytes | str) -> object:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if marker := re.search(r"^(<{7}|={7}|>{7})", error.doc, re.MULTILINE):
            line = error.doc.count("\n", 0, marker.start()) + 1
            problem = f"line {line}: an unresolved merge conflict"
        else:
            problem = f"line {error.lineno}: not JSON ({error.msg})"
    except RecursionError:
        problem = f"it is {_TOO_DEEP}"
    except ValueError as error:
        problem = f"not readable as JSON ({error})"
    raise BaselineError(f"{problem}. {_REMEDY}")


def _entry(value: object, place: str) -> Entry:
    entry = _mapping(value, place, ("automatic", "environment", "figures", "layers"))
    figures = _mapping(entry.get("figures"), f"{place} > figures", IN_BASELINES)
    if not figures:
        raise _wrong(f"{place} > figures", "at least one figure", figures)
    layers = _mapping(entry.get("layers", {}), f"{place} > layers")
    environment = _mapping(entry.get("environment", {}), f"{place} > environment")
    automatic = entry.get("automatic", False)
    if not isinstance(automatic, bool):
        raise _wrong(f"{place} > automatic", "true or false", automatic)
    return Entry(
        {name: _integer(n, f"{place} > {name}", least=0) for name, n in figures.items()},
        {name: _layer(row, f"{place} > layer {name!r}") for name, row in layers.items()},
        {name: _text(text, f"{place} > {name}") for name, text in environment.items()},
        automatic,
    )


def _layer(value: object, place: str) -> LayerEntry:
    row = dict(_mapping(value, place, ("class", "settings", "calls", *PER_LAYER)))
    class_name = _text(row.pop("class", None), f"{place} > class")
    settings = _mapping(row.pop("settings", {}), f"{place} > settings")
    for name, setting in settings.items():
        _check_setting(setting, f"{place} > {name}", level=_LEVEL_OF_SETTINGS + 1)
    amounts = {name: _integer(n, f"{place} > {name}") for name, n in row.items()}
    return LayerEntry(class_name, settings, amounts)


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
