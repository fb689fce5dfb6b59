"""Finds the entries that a run did not use, and decides which of them are safe to delete."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_torchmem.baselines import entries
from pytest_torchmem.baselines.entries import Entry, EntryKey, needs_gpu
from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.multiprocess.ranks import Rank, rank_in


class UnusedEntry(NamedTuple):
    """An entry for which this run made no measurement."""

    file: str
    key: EntryKey
    keep_reason: str = ""
    """Why another run may still need it. Without a reason, it is stale."""


def checked_keys(recorded: Mapping[EntryKey, Entry], *, measure_all: bool) -> list[EntryKey]:
    """Entries that ``--torchmem-all`` made are checked only by runs with that flag."""
    return [key for key, entry in recorded.items() if measure_all or not entry.automatic]


def unused_by_passed_test(
    file: str, recorded: Iterable[EntryKey], made: Collection[EntryKey], rank: Rank | None = None
) -> Iterator[UnusedEntry]:
    """A test may pick its device, its ranks or its measurements by what the machine has."""
    worlds = {_world_size(rank_in(key.measurement)) for key in made} | {_world_size(rank)}
    names = {key.measurement for key in made}
    gpus = {key.device for key in made if needs_gpu(key.device)}
    for key in recorded:
        if _world_size(rank_in(key.measurement)) not in worlds:
            yield UnusedEntry(file, key, "it was measured with another number of ranks this time")
        elif key.measurement in names:
            if key not in made and entries.is_predicted(key.device):
                yield UnusedEntry(file, key, "it was measured on another device this time")
        elif key.device in gpus if gpus else not needs_gpu(key.device):
            yield UnusedEntry(file, key)


def unused_by_missing_test(
    file: str, recorded: Collection[EntryKey], keep_reason: str
) -> Iterator[UnusedEntry]:
    """A test that has only ever run on a GPU may exist only where there is one."""
    if all(needs_gpu(key.device) for key in recorded):
        keep_reason = "its test may exist only where there is such a device"
    return (UnusedEntry(file, key, keep_reason) for key in recorded)


def unused_by_missing_files(
    store: BaselineStore, root: Path, *, measure_all: bool
) -> Iterator[UnusedEntry]:
    """The entries of test files that have been deleted."""
    # A run with the wrong root directory must not take every test file for deleted.
    roots = (root, *store.directory.parents, *store.directory.resolve().parents)
    # A linked folder may be shared with another project, which has other test files.
    for file in store.files(follow_links=False):
        if not _is_absent(root / f"{file.removesuffix('.json')}.py"):
            continue
        try:
            recorded, test_file = store.contents(file)
        except BaselineError:
            continue
        # Its tests are in an installed package, or it is in another project's baseline directory.
        if test_file is None or entries.file_for(test_file) != file:
            continue
        if all(_is_absent(top / test_file) for top in roots):
            for key in checked_keys(recorded, measure_all=measure_all):
                yield UnusedEntry(file, key)


def _world_size(rank: Rank | None) -> int:
    return rank.world_size if rank else 1


def _is_absent(path: Path) -> bool:
    """False for a dangling link or inside a forbidden directory, where the file may exist."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
