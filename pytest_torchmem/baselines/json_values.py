"""Checks the values in a baseline file, and names the place of one that is wrong."""

import json
from collections.abc import Collection
from typing import Any

from pytest_torchmem.errors import BaselineError
from pytest_torchmem.text.suggestions import suggest

MAX_LEVELS = 32
TOO_DEEP = f"nested deeper than the limit of {MAX_LEVELS} levels"
LARGEST_NUMBER = 10**30
REMEDY = "Mend the file, restore it from version control, or delete it and run --torchmem-update."


def as_object(value: object, place: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong_value(place, "an object", value)
    # A key that we ignored would go unchecked, and be lost at the next update.
    for key in value:
        if keys is not None and key not in keys:
            raise BaselineError(f"{place} has the unknown key {key!r}. {suggest(key, keys)}")
    return value


def as_integer(value: object, place: str, least: int | None = None) -> int:
    if type(value) is not int or (least is not None and value < least):
        bound = "" if least is None else f", {least} or more"
        raise wrong_value(place, f"a whole number{bound}", value)
    if abs(value) > LARGEST_NUMBER:
        raise wrong_value(place, f"at most {LARGEST_NUMBER:.0e}", value)
    return value


def as_text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise wrong_value(place, "a text", value)
    return value


def wrong_value(place: str, expected: str, value: object) -> BaselineError:
    if value and isinstance(value, list | dict):
        found = "a list" if isinstance(value, list) else "an object"
    else:
        found = "missing" if value is None else json.dumps(value)[:40]
    return BaselineError(f"{place} should be {expected}, but is {found}. {REMEDY}")
