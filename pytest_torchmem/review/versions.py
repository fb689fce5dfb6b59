"""Parses successive versions of baseline files, at the cost of what has changed between them."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from pytest_torchmem.baselines import file_format
from pytest_torchmem.baselines.file_format import BaselineFile
from pytest_torchmem.errors import BaselineError

# As `file_format.dumps` lays a file out.
_HEAD = re.compile(rb'\{\n(?:  "\w+": [^\n{\[]*,\n)+  "tests": \{')
_TEST, _END = b'\n    "', b"\n  }\n}\n"
_LFS_POINTER = b"version https://git-lfs"


class Unreadable(NamedTuple):
    """A file that is damaged, or is other JSON."""

    reason: str
    is_baseline: bool
    """As far as the file itself tells."""


class _Version(NamedTuple):
    blob: str
    contents: BaselineFile | Unreadable
    tests: dict[bytes, BaselineFile]
    """Each test's text, with what it says."""


def why_unreadable(reason: str, names_a_version: bool) -> Unreadable:
    """Other programs' JSON may have a ``format_version`` too."""
    is_foreign = reason.startswith(("format_version should", "the file ", "tests should"))
    return Unreadable(reason, names_a_version and not is_foreign)


class FileVersions:
    """Keeps the last version of each file. What has not changed stays the same object."""

    def __init__(self, read_blob: Callable[[str], bytes]) -> None:
        self._read_blob = read_blob
        self._last: dict[str, _Version] = {}

    def read(self, file: str, blob: str) -> BaselineFile | Unreadable:
        last = self._last.get(file)
        if last is None or last.blob != blob:
            data = self._read_blob(blob)
            last = self._last[file] = _by_test(blob, data, last) or _Version(blob, _whole(data), {})
        return last.contents


def _by_test(blob: str, data: bytes, last: _Version | None) -> _Version | None:
    """``None`` for a file that we did not write like this, or that is damaged."""
    if not data.endswith(_END):
        return None
    head, *texts = (data.removesuffix(_END) + b",").split(_TEST)
    if not (_HEAD.fullmatch(head) and all(text.endswith(b",") for text in texts)):
        return None
    known = last.tests if last else {}
    with suppress(BaselineError):
        tests = {
            text: known.get(text) or file_format.loads(head + _TEST + text[:-1] + _END)
            for text in texts
        }
        entries = {key: entry for one in tests.values() for key, entry in one.entries.items()}
        if len({key.test for key in entries}) == len(texts):
            contents = file_format.loads(head + _END)._replace(entries=entries)
            return _Version(blob, contents, tests)
    return None


def _whole(data: bytes) -> BaselineFile | Unreadable:
    if data.startswith(_LFS_POINTER):
        return Unreadable("it is kept in Git LFS, so the commit has only a pointer.", False)
    if not file_format.names_a_version(data.replace(b"\0", b"").decode("ascii", "ignore")):
        return Unreadable("it is not a baseline file.", False)
    if len(data) > file_format.MAX_BYTES:
        return Unreadable("it is larger than a baseline file may be.", True)
    try:
        return file_format.loads(data)
    except file_format.MergeConflictError as error:
        return Unreadable(f"line {error.line}: a merge conflict was committed unresolved.", True)
    except BaselineError as error:
        return why_unreadable(str(error).partition(" Mend the file")[0], True)
