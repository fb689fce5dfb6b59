"""Pairs the layers of a list in which one was inserted or removed, so that the rest have moved."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from pytest_torchmem.baselines.entries import Entry, LayerEntry

REMOVED = " [removed]"
"""Follows the index of a removed layer, whose place another has taken."""
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_LONGEST_LIST = 500  # Pairing takes quadratic time.


def renumbered(baseline: Entry, now: Entry) -> Entry:
    """The baseline, with each layer under the name that it has now."""
    if baseline.layers.keys() == now.layers.keys():
        return baseline
    old_lists, new_lists = _lists_in(baseline), _lists_in(now)
    names: dict[str, str] = {}
    moves: dict[str, dict[str, str]] = {}
    for name in sorted(baseline.layers, key=len):
        parent, dot, own = name.rpartition(".")
        new_parent = names.get(parent, parent)
        if parent not in moves:
            moves[parent] = _moves(old_lists[parent], new_lists[new_parent])
        names[name] = new_parent + dot + moves[parent].get(own, own)
    return baseline._replace(layers={names[name]: row for name, row in baseline.layers.items()})


def _lists_in(entry: Entry) -> dict[str, dict[str, LayerEntry]]:
    """For each layer, its numbered children."""
    lists: dict[str, dict[str, LayerEntry]] = defaultdict(dict)
    for name, row in entry.layers.items():
        parent, _, own = name.rpartition(".")
        if _INDEX.fullmatch(own):
            lists[parent][own] = row
    return lists


def _moves(old: dict[str, LayerEntry], new: dict[str, LayerEntry]) -> dict[str, str]:
    if len(old) == len(new) or max(len(old), len(new)) > _LONGEST_LIST:
        return {}
    before, after = sorted(old, key=int), sorted(new, key=int)
    moves = {index: index + REMOVED for index in before if index in new}
    pairs = _pairs([_traits(old[i]) for i in before], [_traits(new[i]) for i in after])
    return moves | {before[i]: after[j] for i, j in pairs}


def _traits(row: LayerEntry) -> tuple[str, ...]:
    return row.class_name, repr(sorted(row.settings.items()))


def _pairs(
    old: Sequence[tuple[str, ...]], new: Sequence[tuple[str, ...]]
) -> Iterator[tuple[int, int]]:
    """Equal layers first, then those of one class between them, then what is left, by place."""
    matcher = SequenceMatcher(None, old, new, autojunk=False)
    for verb, i, old_end, j, new_end in matcher.get_opcodes():
        if verb == "equal":
            yield from zip(range(i, old_end), range(j, new_end), strict=True)
        elif verb == "replace":
            gaps = ([one[:-1] for one in gap] for gap in (old[i:old_end], new[j:new_end]))
            yield from ((i + a, j + b) for a, b in _pairs(*gaps))
