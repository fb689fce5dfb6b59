"""All the baselines of a project, as a commit or the working tree has them."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_torchmem.baselines import file_format
from pytest_torchmem.baselines.entries import Entry, EntryKey, file_for
from pytest_torchmem.baselines.file_format import BaselineFile
from pytest_torchmem.baselines.store import BaselineStore, holds_baselines
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.git.errors import GitError
from pytest_torchmem.git.objects import ObjectReader
from pytest_torchmem.git.repository import Repository
from pytest_torchmem.review.versions import FileVersions, Unreadable, why_unreadable

_LEAVES = "it is a submodule, or a link to something that the commit does not have."


class Place(NamedTuple):
    """Where an entry is in the baseline directory."""

    file: str
    key: EntryKey


@dataclass
class Snapshot:
    """Files are named by their path inside the baseline directory."""

    files: dict[str, BaselineFile] = field(default_factory=dict)
    unreadable: dict[str, Unreadable] = field(default_factory=dict)
    """Files, and folders that git has only as a link."""

    def __bool__(self) -> bool:
        return bool(self.files) or any(one.is_baseline for one in self.unreadable.values())

    def __getitem__(self, place: Place) -> Entry:
        return self.files[place.file].entries[place.key]

    def __contains__(self, place: Place) -> bool:
        return place.file in self.files and place.key in self.files[place.file].entries

    def places(self) -> Iterator[Place]:
        return (Place(file, key) for file, one in self.files.items() for key in one.entries)

    def hides(self, file: str) -> bool:
        """Whether it may have entries in that file which cannot be read."""
        return any(f"{file}/".startswith(f"{name}/") for name in self.unreadable)

    def problems(self, other: "Snapshot") -> dict[str, str]:
        """What cannot be read, if it says that it is a baseline or is one in the ``other``."""
        return {
            name: one.reason
            for name, one in sorted(self.unreadable.items())
            if one.is_baseline or any(f"{file}/".startswith(f"{name}/") for file in other.files)
        }

    def test_id(self, place: Place) -> str:
        test_file = self.files[place.file].test_file
        # A file that was renamed by hand still has its old test_file.
        if test_file is None or file_for(test_file) != place.file:
            test_file = place.file.removesuffix(".json") + ".py" * bool(test_file)
        return f"{test_file}::{place.key.test}"


def working_tree(directory: Path) -> Snapshot:
    """With the files that git does not track."""
    store, snapshot = BaselineStore(directory), Snapshot()
    for file in store.files():
        try:
            snapshot.files[file] = store.contents(file)
        except BaselineError as error:
            reason = str(error).partition(f"{os.path.basename(file)}: ")[2] or str(error)
            snapshot.unreadable[file] = why_unreadable(reason, holds_baselines(directory / file))
    return snapshot


class SnapshotReader:
    """Reads commits. It parses only what differs from the commit that it read last."""

    def __init__(self, repository: Repository, objects: ObjectReader, directory: Path) -> None:
        self.repository, self.directory, self._objects = repository, directory, objects
        self.folder = _folder_in(repository, directory)
        self.linked: set[str] = set()
        """The files outside the folder that links in it have led to."""
        self._versions = FileVersions(lambda blob: objects.read(blob, file_format.MAX_BYTES + 1))

    def at(self, commit: str, folder: str) -> Snapshot:
        snapshot = Snapshot()
        for name, path, blob in self._objects.files_in(commit, folder):
            if blob is None:
                snapshot.unreadable[name] = Unreadable(_LEAVES, is_baseline=False)
            elif name.endswith(".json"):
                if not path.startswith(f"{folder}/".lstrip("/")):
                    self.linked.add(path)
                if isinstance(contents := self._versions.read(name, blob), Unreadable):
                    snapshot.unreadable[name] = contents
                else:
                    snapshot.files[name] = contents
        return snapshot

    def find(self, commit: str, files: Collection[str] | None = None) -> tuple[Snapshot, str]:
        """The commit's baselines and their folder, also if that has been moved since.

        Such a folder is gone from the working tree, and has some of the ``files`` of today's.
        """
        if snapshot := self.at(commit, self.folder):
            return snapshot, self.folder
        wanted = set(BaselineStore(self.directory).files() if files is None else files)
        votes: Counter[str] = Counter()
        for path in self.repository.files_at(commit):
            parts = path.split("/") if path.endswith(".json") else []
            for depth in range(1, len(parts)):
                if "/".join(parts[depth:]) in wanted:
                    votes["/".join(parts[:depth])] += 1
        for folder, _ in votes.most_common():
            if not self._is_in_use(folder) and (earlier := self.at(commit, folder)):
                return earlier, folder
        return snapshot, self.folder

    def _is_in_use(self, folder: str) -> bool:
        """By another project of the repository."""
        top, ours = self.repository.top / folder, os.path.realpath(self.directory)
        paths = (Path(os.path.realpath(top / file)) for file in BaselineStore(top).files())
        return any(holds_baselines(one) and not one.is_relative_to(ours) for one in paths)


@contextmanager
def reading(root: Path, directory: Path) -> Iterator[SnapshotReader]:
    """For the repository that holds ``root``."""
    repository = Repository(root)
    with repository.objects() as objects:
        yield SnapshotReader(repository, objects, directory)


def _folder_in(repository: Repository, directory: Path) -> str:
    real, top = Path(os.path.realpath(directory)), repository.top
    inside = [one for one in (real, *real.parents) if top in one.parents]
    nested = next((one for one in inside if os.path.lexists(one / ".git")), None)
    if real.is_relative_to(top) and not nested:
        return "" if real == top else real.relative_to(top).as_posix()
    link = f" is a link to {real}, which" * (real != directory)
    where = f"in another repository, {nested}" if nested else f"outside the repository {top}"
    raise GitError(
        f"the baseline directory {directory}{link} is {where}. So this one's commits have no "
        "baselines. To read another's, give `torchmem diff` or `torchmem log` --baseline-dir."
    )
