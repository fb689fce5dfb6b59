"""Finds the entries that have moved: their file, their test or their measurement was renamed."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.review.snapshots import Place, Snapshot


def _amounts(entry: Entry) -> Hashable:
    return tuple(sorted(entry.figures.items())), tuple(sorted(entry.layers))


def _function(place: Place) -> str:
    path, bracket, parameters = place.key.test.partition("[")
    return path.rpartition("::")[2] + bracket + parameters


# What two entries must have in common, surest first, and whether that includes their figures.
_LIKENESSES: tuple[tuple[Callable[[Place], Hashable], bool], ...] = (
    (lambda place: (posixpath.basename(place.file), place.key), False),
    (lambda place: place.key, True),
    (lambda place: (place.file, _function(place), place.key.measurement), False),
    (lambda place: (place.file, place.key.measurement), True),
    (lambda place: (place.file, place.key.test), True),
    (lambda place: place.key, False),
    (lambda place: (), True),
)


def find_moves(old: Snapshot, new: Snapshot) -> dict[Place, Place]:
    """For each entry that has moved, where it was. With two candidates, neither is taken."""
    gone, added = only_in(old, new), only_in(new, old)
    moves: dict[Place, Place] = {}
    for likeness, with_figures in _LIKENESSES if gone and added else ():
        alike: dict[Hashable, tuple[list[Place], list[Place]]] = defaultdict(lambda: ([], []))
        for side, (snapshot, places) in enumerate(((old, gone), (new, added))):
            for place in places:
                amounts = with_figures and _amounts(snapshot[place])
                alike[likeness(place), place.key.device, amounts][side].append(place)
        for before, after in alike.values():
            if len(before) == len(after) == 1 and _is_related(old, before[0], new, after[0]):
                moves[after[0]] = before[0]
        gone, added = _without(gone, moves.values()), _without(added, moves)
    return moves


def only_in(snapshot: Snapshot, other: Snapshot) -> list[Place]:
    """Without those whose file the other has, and cannot read."""
    return [
        place
        for file, contents in snapshot.files.items()
        if contents is not other.files.get(file) and not other.hides(file)
        for key in contents.entries
        if (place := Place(file, key)) not in other
    ]


def _is_related(old: Snapshot, before: Place, new: Snapshot, after: Place) -> bool:
    """Many files have a ``test_step``, so a name alone does not do."""
    first, second = old[before].layers, new[after].layers
    shared = sum(name in second and second[name][0] == row[0] for name, row in first.items())
    is_renamed_file = before.file not in new.files and after.file not in old.files
    return is_renamed_file or 2 * shared >= min(len(first), len(second))


def _without(places: list[Place], taken: Iterable[Place]) -> list[Place]:
    taken = set(taken)
    return [place for place in places if place not in taken]
