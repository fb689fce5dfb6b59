"""Fits layers' names into a table: one name for repeated layers, and short names that differ."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

_Row = TypeVar("_Row")
_INDEX = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^. ])")
"""A part of a layer's name that is its place in a list."""
_PLACES = re.compile(r"[\d,*-]+( .*)?")
_MOST_RANGES = 3
_OUTLIER = 4  # Times the next largest.


def repeated(
    rows: Iterable[_Row], label: Callable[[_Row], str], size: Callable[[_Row], int] | None = None
) -> list[list[_Row]]:
    """Groups the rows whose labels differ only in indices. One that dwarfs the rest stays apart."""
    alike: dict[tuple[str, ...], list[_Row]] = defaultdict(list)
    for row in rows:
        alike[tuple(_INDEX.split(label(row)))].append(row)
    groups = []
    for group in alike.values():
        if size and len(group) > 1:
            first, *rest = sorted(group, key=size, reverse=True)
            if size(first) > _OUTLIER * size(rest[0]):
                groups += [[first], rest]
                continue
        groups.append(group)
    return groups


def one_name_for(names: Sequence[str]) -> str:
    """For one of the groups of `repeated`, such as ``layers.0-31.mlp``."""
    if len(names) == 1:
        return names[0]
    indices = zip(*(map(int, _INDEX.findall(name)) for name in names), strict=True)
    each = (list(ranges_of(set(one))) for one in indices)
    return _INDEX.sub(lambda _: _joined(next(each)), names[0])


def _joined(ranges: Sequence[str]) -> str:
    return ",".join(ranges) if len(ranges) <= _MOST_RANGES else "*"


def ranges_of(indices: Iterable[int]) -> Iterator[str]:
    for _, run in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)


def told_apart(labels: Sequence[str], width: int) -> list[str]:
    """Leaves out whole parts of the labels that are too long, but none that tells two apart."""
    parts = [label.split(".") for label in labels]
    short = list(labels)
    for row, own in enumerate(parts):
        others = [*parts[:row], *parts[row + 1 :]]
        dropped: set[int] = set()
        # The last part has the class. An index means nothing without the list's name before it.
        places = range(len(own) - 1)
        needed = {i for i in places if any(map(_PLACES.fullmatch, own[i : i + 2]))}
        # What leads to the first list is wrappers, which are worth nothing in part.
        wrappers = min(needed, default=0) if len(short[row]) > width else 0
        for place in [i for i in places if i not in needed]:
            if len(short[row]) <= width and place >= wrappers:
                break
            kept = [part for i, part in enumerate(own) if i not in dropped and i != place]
            if not any(other != own and _has_in_order(other, kept) for other in others):
                dropped.add(place)
                short[row] = min(_without(own, dropped), short[row], key=len)
    return short


def _has_in_order(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    rest = iter(parts[:-1])
    return parts[-1] == wanted[-1] and all(part in rest for part in wanted[:-1])


def _without(parts: Sequence[str], dropped: set[int]) -> str:
    runs = groupby(enumerate(parts), lambda pair: pair[0] in dropped)
    return "".join("..." if gone else ".".join(part for _, part in run) for gone, run in runs)
