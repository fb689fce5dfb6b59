"""Writes many layer names as one pattern, such as ``layers.{0-31}.mlp.{gate,up}``, and reads it.

A part in braces lists names and ranges. A part that starts with a backslash is the text after it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from typing import TypeAlias

from pytest_torchmem.text.layer_names import ranges_of

_WORD = re.compile(r"\w+")
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_RANGE = re.compile(rf"({_INDEX.pattern})\s*-\s*({_INDEX.pattern})")
_Choices: TypeAlias = tuple[frozenset[str], ...]
"""What each part of a name may be."""


def patterns_for(names: Iterable[str]) -> list[str]:
    """Patterns that give exactly these names, each once."""
    found: list[_Choices] = [tuple(frozenset([p]) for p in name.split(".")) for name in names]
    if len(found) > 1:
        places = range(max(map(len, found)))
        # Indices first, so that a block's rows stay together.
        for joins in (_INDEX, _WORD):
            for place in reversed(places):
                found = _joined_at(place, found, joins)
    return [".".join(map(_part_for, choices)) for choices in found]


def _joined_at(place: int, found: Sequence[_Choices], joins: re.Pattern[str]) -> list[_Choices]:
    others = []
    alike: dict[tuple[_Choices, _Choices], set[str]] = defaultdict(set)
    for choices in found:
        if place < len(choices) and all(map(joins.fullmatch, choices[place])):
            alike[choices[:place], choices[place + 1 :]] |= choices[place]
        else:
            others.append(choices)
    return others + [(*head, frozenset(parts), *tail) for (head, tail), parts in alike.items()]


def _part_for(choices: frozenset[str]) -> str:
    if len(choices) == 1:
        (part,) = choices
        return f"\\{part}" if part.startswith(("{", "\\")) else part
    indices = [int(part) for part in choices if _INDEX.fullmatch(part)]
    words = sorted(part for part in choices if not _INDEX.fullmatch(part))
    return "{" + ",".join([*ranges_of(indices), *words]) + "}"


def count_names(pattern: str) -> int:
    """Without making them. Like `names_in`, it raises ``ValueError`` for a broken pattern."""
    if "{" not in pattern:
        return 1
    return prod(sum(map(len, _items_of(part))) for part in pattern.split("."))


def names_in(pattern: str) -> list[str]:
    if "{" not in pattern and "\\" not in pattern:
        return [pattern]
    parts = ([str(one) for item in _items_of(part) for one in item] for part in pattern.split("."))
    return list(map(".".join, product(*parts)))


def _items_of(part: str) -> list[Sequence[object]]:
    if not part.startswith("{"):
        return [[part.removeprefix("\\")]]
    items: list[Sequence[object]] = []
    for item in map(str.strip, part[1:-1].split(",")) if part.endswith("}") else [""]:
        if (ends := _RANGE.fullmatch(item)) and int(ends[1]) <= int(ends[2]):
            items.append(range(int(ends[1]), int(ends[2]) + 1))
        elif _WORD.fullmatch(item):
            items.append([item])
        else:
            raise ValueError(f"{part!r} is not a list of names and ranges, such as {{0-3,head}}")
    return items
