"""Each entry's figures, over the commits that changed them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.figures import IN_BASELINES
from pytest_torchmem.git.repository import SHORT_ID, Commit
from pytest_torchmem.review.moves import find_moves, only_in
from pytest_torchmem.review.snapshots import Place, Snapshot, SnapshotReader

_SHALLOW = (
    "this is a shallow clone, so older commits may be missing. `git fetch --unshallow` gets them."
)


class FigureAt(NamedTuple):
    """A figure as one commit recorded it."""

    commit: Commit
    amount: int
    degree: int | None


@dataclass
class EntryHistory:
    """One entry, under the name that it had last."""

    place: Place
    test_id: str = ""
    figures: dict[str, list[FigureAt]] = field(default_factory=dict)
    """Oldest first. Each differs from the one before it."""
    removed_in: Commit | None = None
    conflict: bool = False
    """It waits for a new measurement after a merge."""

    def record(self, commit: Commit, entry: Entry) -> None:
        self.removed_in, self.conflict = None, entry.conflict
        # A conflict's figures are one side's, and were never those of this commit.
        for figure in IN_BASELINES if not (entry.conflict and self.figures) else ():
            if figure in entry.figures:
                points = self.figures.setdefault(figure, [])
                point = FigureAt(commit, entry.figures[figure], entry.degrees.get(figure))
                if not points or points[-1][1:] != point[1:]:
                    points.append(point)


class BaselineHistory(NamedTuple):
    entries: list[EntryHistory]
    notes: list[str]


def read_history(reader: SnapshotReader, head: str) -> BaselineHistory:
    notes = [_SHALLOW] * reader.repository.is_shallow
    entries: dict[Place, EntryHistory] = {}
    replaced: list[EntryHistory] = []
    damaged: dict[str, list[str]] = {}
    last = Snapshot()
    for commit, folder in reversed(list(_commits(reader, head))):
        now = reader.at(commit.id, folder)
        for name, reason in now.problems(last).items():
            damaged.setdefault(name, []).append(f"{commit.id[:SHORT_ID]}: {reason}")
        # A damaged version says nothing, so the one before it still holds.
        if now.unreadable:
            now.files |= {file: one for file, one in last.files.items() if now.hides(file)}
        now.unreadable.clear()
        for place in only_in(last, now):
            entries[place].removed_in = commit
        moved = {to: entries.pop(source) for to, source in find_moves(last, now).items()}
        replaced += [entries[place] for place in moved if place in entries]
        entries |= moved
        for place in _touched(last, now):
            history = entries.setdefault(place, EntryHistory(place))
            history.place, history.test_id = place, now.test_id(place)
            history.record(commit, now[place])
        last = now
    for name, (first, *others) in damaged.items():
        more = f" Nor can it in {len(others)} later commits." * bool(others)
        notes.append(f"cannot read {name} in {first}{more}")
    return BaselineHistory([*entries.values(), *replaced], notes)


def _commits(reader: SnapshotReader, head: str) -> Iterator[tuple[Commit, str]]:
    """Newest first, each with the folder that had the baselines then."""
    repository, (_, folder) = reader.repository, reader.find(head)
    while commits := repository.commits_changing(head, [folder, *sorted(reader.linked)]):
        yield from ((commit, folder) for commit in commits)
        if (parent := repository.parent_of(commits[-1].id)) is None:
            break
        earlier, folder = reader.find(parent, reader.at(commits[-1].id, folder).files)
        if not earlier:
            break
        head = parent


def _touched(last: Snapshot, now: Snapshot) -> Iterator[Place]:
    for file, contents in now.files.items():
        if (before := last.files.get(file)) is not contents:
            known = before.entries if before and before.test_file == contents.test_file else {}
            changed = (key for key, one in contents.entries.items() if known.get(key) is not one)
            yield from (Place(file, key) for key in changed)
