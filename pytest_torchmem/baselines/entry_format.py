"""One entry, as the JSON values that a baseline file has of it."""

from typing import Any

from pytest_torchmem.baselines.entries import BY_LINE, Entry, FirstCall, LayerEntry
from pytest_torchmem.baselines.json_values import (
    LARGEST_NUMBER,
    MAX_LEVELS,
    REMEDY,
    TOO_DEEP,
    as_integer,
    as_object,
    as_text,
    wrong_value,
)
from pytest_torchmem.baselines.layer_rows import MODEL_KEY, layers_from, rows_of
from pytest_torchmem.baselines.name_patterns import count_names, names_in
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.figures import IN_BASELINES, PER_LAYER

ENTRY_KEYS = (
    *("automatic", "environment", "figures", "layers"),
    *("first_call", "ranges", "runs"),  # Since format 2.
    *("by_layer", "by_line", "conflict", "degrees", "setup"),  # Since format 3.
)
MAX_LAYERS = 2_000_000
"""In one file. A pattern of a few bytes could otherwise ask for any amount of memory."""
TOO_MANY_LAYERS = f"it has over {MAX_LAYERS:,} layers in all. Split its test module."

_LEVEL_OF_SETTINGS = 8
_LAYER_KEYS = frozenset(("class", "settings", "calls", *PER_LAYER))
_CONTAINERS = frozenset((dict, list))


def values_of(entry: Entry) -> dict[str, object]:
    optional = {
        "automatic": entry.automatic,
        "by_layer": rows_of(entry),
        "conflict": entry.conflict,
        "degrees": entry.degrees,
        "first_call": entry.first_call and entry.first_call._asdict(),
        "ranges": entry.ranges,
        "runs": entry.runs > 1 and entry.runs,
        "setup": entry.setup,
    }
    values: dict[str, object] = {"environment": entry.environment, "figures": entry.figures}
    if entry.lines is not None:
        values["by_line"] = entry.lines
    return values | {key: value for key, value in optional.items() if value}


def count_layers(value: object, place: str) -> int:
    """Of an entry that has not been read yet."""
    rows = as_object(as_object(value, place).get("by_layer", {}), f"{place} > by_layer")
    try:
        return sum(map(count_names, rows))
    except ValueError as error:
        raise BaselineError(f"{place} > by_layer: {error}. {REMEDY}") from None


def entry_from(value: object, place: str) -> Entry:
    """Its keys tell its form, not the file's version: a merge may have mixed two formats."""
    entry = as_object(value, place, ENTRY_KEYS)
    figures = as_object(entry.get("figures"), f"{place} > figures", IN_BASELINES)
    ranges = as_object(entry.get("ranges", {}), f"{place} > ranges", IN_BASELINES)
    degrees = as_object(entry.get("degrees", {}), f"{place} > degrees", IN_BASELINES)
    has_first_call = "first_call" in entry
    if not figures:
        raise wrong_value(f"{place} > figures", "at least one figure", figures)
    return Entry(
        {name: as_integer(n, f"{place} > {name}", least=0) for name, n in figures.items()},
        _layers(entry, place),
        _texts(entry, "environment", place),
        _flag(entry.get("automatic", False), f"{place} > automatic"),
        as_integer(entry.get("runs"), f"{place} > runs", least=2)
        if ranges or has_first_call
        else 1,
        {name: _range(ends, f"{place} > ranges > {name}") for name, ends in ranges.items()},
        _first_call(entry["first_call"], f"{place} > first_call") if has_first_call else None,
        {
            name: as_integer(n, f"{place} > degrees > {name}", least=0)
            for name, n in degrees.items()
        },
        _texts(entry, "setup", place),
        _lines(entry["by_line"], place) if "by_line" in entry else None,
        _flag(entry.get("conflict", False), f"{place} > conflict"),
    )


def _flag(value: object, place: str) -> bool:
    if not isinstance(value, bool):
        raise wrong_value(place, "true or false", value)
    return value


def _texts(entry: dict[str, Any], key: str, place: str) -> dict[str, str]:
    texts = as_object(entry.get(key, {}), f"{place} > {key}")
    return {name: as_text(text, f"{place} > {name}") for name, text in texts.items()}


def _lines(value: object, place: str) -> dict[str, dict[str, int]]:
    lines = as_object(value, f"{place} > by_line")
    for line, figures in lines.items():
        for figure, amount in as_object(figures, f"{place} > {line}", BY_LINE).items():
            as_integer(amount, f"{place} > {line} > {figure}", least=0)
    return lines


def _layers(entry: dict[str, Any], place: str) -> dict[str, LayerEntry]:
    if "by_layer" not in entry:
        rows = as_object(entry.get("layers", {}), f"{place} > layers")
        return {name: _layer(row, place, name) for name, row in rows.items()}
    if "layers" in entry:
        raise BaselineError(f"{place} has both layers and by_layer. {REMEDY}")
    own: dict[str, LayerEntry] = {}
    models = set()
    for pattern, row in entry["by_layer"].items():
        names = names_in(pattern)
        if type(row) is dict and _flag(row.pop(MODEL_KEY, False), f"{place} > {MODEL_KEY}"):
            models.update(names)
        layer = _layer(row, place, pattern)
        for name in names:
            if name in own:
                raise BaselineError(
                    f"{place} has the layer {name!r} twice, perhaps after a merge. {REMEDY}"
                )
            own[name] = layer
    return layers_from(own, models)


def _range(value: object, place: str) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise wrong_value(place, "the least and the most that is allowed", value)
    low = as_integer(value[0], f"{place} > its first number", least=0)
    return low, as_integer(value[1], f"{place} > its second number", least=max(low, 1))


def _first_call(value: object, place: str) -> FirstCall:
    call = as_object(value, place, ("extra", "figure", "lines"))
    if (figure := call.get("figure")) not in PER_LAYER:
        raise wrong_value(f"{place} > figure", "a figure that is known by line", figure)
    lines = as_object(call.get("lines"), f"{place} > lines")
    extra = as_object(call.get("extra"), f"{place} > extra", IN_BASELINES)
    if not lines:
        raise wrong_value(f"{place} > lines", "at least one line", lines)
    for name, amount in (*lines.items(), *extra.items()):
        as_integer(amount, f"{place} > {name}", least=1)
    return FirstCall(str(figure), lines, extra)


def _layer(row: Any, entry_place: str, name: str) -> LayerEntry:
    """Layers are most of a file, so a sound one is taken as it is, without naming its places."""
    if type(row) is not dict or not row.keys() <= _LAYER_KEYS:
        as_object(row, f"{entry_place} > layer {name!r}", sorted(_LAYER_KEYS))
    class_name, settings = row.pop("class", None), row.pop("settings", {})
    if not (type(class_name) is str and type(settings) is dict and _are_plain(settings, row)):
        place = f"{entry_place} > layer {name!r}"
        as_text(class_name, f"{place} > class")
        for key, setting in as_object(settings, f"{place} > settings").items():
            _check_setting(setting, f"{place} > {key}", level=_LEVEL_OF_SETTINGS + 1)
        for key, amount in row.items():
            as_integer(amount, f"{place} > {key}")
    return LayerEntry(class_name, settings, row)


def _are_plain(settings: dict[str, object], amounts: dict[str, object]) -> bool:
    for amount in amounts.values():
        if type(amount) is not int or abs(amount) > LARGEST_NUMBER:
            return False
    for setting in settings.values():
        if type(setting) is dict or (
            type(setting) is list and not _CONTAINERS.isdisjoint(map(type, setting))
        ):
            return False
    return True


def _check_setting(value: object, place: str, level: int) -> None:
    if isinstance(value, dict):
        raise wrong_value(place, "a plain value or a list", value)
    if isinstance(value, list):
        if level > MAX_LEVELS:
            raise BaselineError(f"{place} is {TOO_DEEP}. {REMEDY}")
        for part in value:
            _check_setting(part, place, level + 1)
