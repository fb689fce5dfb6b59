"""Reads trees and files from one ``git cat-file --batch``, however many commits are asked for."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import IO, NamedTuple

from pytest_torchmem.git.errors import GitError

_TREE, _LINK, _SUBMODULE = b"40000", b"120000", b"160000"
_MOST_LINKS = 40
_CHUNK = 2**20


class TrackedFile(NamedTuple):
    """A file in a commit."""

    name: str
    """From the folder that was listed."""
    path: str
    """From the top of the repository, with links followed."""
    blob: str | None
    """``None`` for a link that leads to nothing in the commit, and for a submodule."""


class _TreeItem(NamedTuple):
    mode: bytes
    id: str


class ObjectReader:
    """Follows links as a checkout of the commit would, as far as they stay inside it."""

    def __init__(self, requests: IO[bytes], answers: IO[bytes]) -> None:
        self._requests, self._answers = requests, answers
        self._tree = lru_cache(maxsize=4096)(self._read_tree)

    def read(self, name: str, most: int | None = None) -> bytes:
        """The object's bytes, or the first ``most`` of them."""
        header = []
        with suppress(BrokenPipeError):
            self._requests.write(f"{name}\n".encode())
            self._requests.flush()
            header = self._answers.readline().split()
        if len(header) != 3:
            raise GitError(f"git cannot read {name}. Is this a partial or a damaged clone?")
        size = int(header[2])
        data = self._answers.read(size if most is None else min(size, most))
        # A line break follows the object.
        for left in range(size - len(data) + 1, 0, -_CHUNK):
            self._answers.read(min(left, _CHUNK))
        return data

    def files_in(self, commit: str, folder: str) -> Iterator[TrackedFile]:
        path, item = self._find(commit, folder)
        if item and item.mode == _TREE:
            yield from self._walk(commit, item.id, "", (path,))

    def _walk(
        self, commit: str, tree: str, prefix: str, above: tuple[str, ...]
    ) -> Iterator[TrackedFile]:
        folder = f"{above[-1]}/".lstrip("/")
        for name, entry in self._tree(tree).items():
            path = folder + name
            path, item = self._find(commit, path) if entry.mode == _LINK else (path, entry)
            if item is None or item.mode == _SUBMODULE:
                yield TrackedFile(prefix + name, folder + name, None)
            elif item.mode != _TREE:
                yield TrackedFile(prefix + name, path, item.id)
            elif path not in above:
                yield from self._walk(commit, item.id, f"{prefix}{name}/", (*above, path))

    def _find(self, commit: str, path: str, links: int = 0) -> tuple[str, _TreeItem | None]:
        item: _TreeItem | None = _TreeItem(_TREE, f"{commit}^{{tree}}")
        names = [] if path in ("", ".") else path.split("/")
        for depth, name in enumerate(names):
            item = self._tree(item.id).get(name) if item and item.mode == _TREE else None
            if item and item.mode == _LINK:
                if links == _MOST_LINKS:
                    return path, None
                target = os.fsdecode(self.read(item.id))
                path = posixpath.join("", *names[:depth], target, *names[depth + 1 :])
                return self._find(commit, posixpath.normpath(path), links + 1)
        return "/".join(names), item

    def _read_tree(self, name: str) -> dict[str, _TreeItem]:
        # A hash has 20 bytes or 32, as the repository chooses, and its name has twice as many.
        pattern = rb"(?s)(\d+) ([^\0]+)\0(.{%d})" % (len(name.partition("^")[0]) // 2)
        rows = re.findall(pattern, self.read(name))
        return {
            os.fsdecode(file): _TreeItem(mode.lstrip(b"0"), raw.hex()) for mode, file, raw in rows
        }
