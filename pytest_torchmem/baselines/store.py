"""Reads the directory of baseline files, and changes it safely."""

import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path

from pytest_torchmem.baselines import file_format
from pytest_torchmem.baselines.entries import Entry, EntryKey, FirstCall
from pytest_torchmem.baselines.file_format import BaselineFile, MergeConflictError
from pytest_torchmem.baselines.locking import locked
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.text.tables import short_path
from pytest_torchmem.text.units import BYTES

_LOCK = ".torchmem.lock"
_END_BYTES = 2**20
"""A larger file is parsed only if this much of each end looks like a baseline file."""


class BaselineStore:
    """Files are named by their path inside the directory, and read once."""

    def __init__(self, directory: Path, *, mends: bool = False) -> None:
        """If it ``mends``, a file with conflict markers reads as the merge of its two sides."""
        self.directory, self._mends = directory, mends
        self._contents: dict[str, BaselineFile | str] = {}
        self._tests: dict[str, dict[str, dict[EntryKey, Entry]]] = {}
        self._devices: dict[str | None, bool] = {}
        self._first_calls: dict[str, list[FirstCall]] = {}

    def files(self, *, follow_links: bool = True) -> list[str]:
        found: list[str] = []
        visited = set()
        for folder, subfolders, names in os.walk(self.directory, followlinks=follow_links):
            if (real := os.path.realpath(folder)) in visited:
                subfolders.clear()
                continue
            visited.add(real)
            inside = Path(folder).relative_to(self.directory)
            found += ((inside / name).as_posix() for name in names if name.endswith(".json"))
        return sorted(found)

    def refuse(self, file: str, reason: str) -> None:
        """From now on, reading the file fails as if it were damaged."""
        self._forget(file)
        self._contents[file] = reason

    def contents(self, file: str) -> BaselineFile:
        if file not in self._contents:
            try:
                self._contents[file] = read_file(self.directory / file, mend=self._mends)
            except BaselineError as error:
                self._contents[file] = str(error)
        contents = self._contents[file]
        if isinstance(contents, str):
            raise BaselineError(contents)
        return contents

    def tests(self, file: str) -> Mapping[str, Mapping[EntryKey, Entry]]:
        if file not in self._tests:
            tests: dict[str, dict[EntryKey, Entry]] = defaultdict(dict)
            for key, entry in self.contents(file).entries.items():
                tests[key.test][key] = entry
            self._tests[file] = dict(tests)
        return self._tests[file]

    def has_any(self, device: str | None = None) -> bool:
        """Whether the project has a baseline, of whichever test, for this device or for any."""
        if device not in self._devices:
            self._devices[device] = any(self._may_cover(file, device) for file in self.files())
        return self._devices[device]

    def first_calls(self, device: str) -> list[FirstCall]:
        """Those of all tests. It reads every file, so ask only when a figure has moved."""
        if device not in self._first_calls:
            found = self._first_calls[device] = []
            for file in self.files():
                with suppress(BaselineError):
                    for key, entry in self.contents(file).entries.items():
                        if entry.first_call and key.device == device:
                            found.append(entry.first_call)
        return self._first_calls[device]

    def files_to_mend(self) -> list[str]:
        """Those with conflict markers that `apply` can replace."""
        found = []
        for file in self.files():
            if holds_baselines(path := self.directory / file) and _has_markers(path):
                with suppress(BaselineError):
                    self.contents(file)
                    found.append(file)
        return found

    def apply(
        self, file: str, add: Mapping[EntryKey, Entry], remove: Set[EntryKey], test_file: str | None
    ) -> None:
        """Keeps all other entries, also those that another run has written meanwhile."""
        path = self.directory / file
        self._forget(file)
        self._devices.clear()
        if problem := why_unreachable(path.parent):
            raise _cannot("write", path, problem)
        try:
            # Beside the real file, which links may give a place in several baseline directories.
            with locked(Path(os.path.realpath(path)).with_name(_LOCK)):
                old = read_file(path, mend=self._mends)
                entries = {k: e for k, e in old.entries.items() if k not in remove} | dict(add)
                if not entries:
                    path.unlink(missing_ok=True)
                elif entries != old.entries or (self._mends and _has_markers(path)):
                    test_file = test_file if add else old.test_file
                    write_file(path, BaselineFile(entries, test_file))
        except TimeoutError:
            raise _cannot("write", path, f"another run does not let go of {_LOCK}.") from None
        except OSError as error:
            raise _cannot("write", path, f"{error.strerror or error}.") from None
        # Not the baseline directory itself, and none that still holds anything.
        with suppress(OSError):
            while (path := path.parent) != self.directory:
                path.rmdir()

    def _forget(self, file: str) -> None:
        self._contents.pop(file, None)
        self._tests.pop(file, None)

    def _may_cover(self, file: str, device: str | None) -> bool:
        try:
            return any(device in (None, key.device) for key in self.contents(file).entries)
        except BaselineError:
            # A damaged baseline must still make a missing entry fail. Other JSON, which a folder
            # of this name often holds in a research project, is ignored.
            return holds_baselines(self.directory / file)


def holds_baselines(path: Path) -> bool:
    """Whether it is a baseline file, sound or damaged, as far as its two ends tell."""
    try:
        return path.is_file() and any(map(file_format.names_a_version, _ends_of(path)))
    except OSError:
        return False


def why_unreachable(folder: Path) -> str:
    """Empty if the folder exists or could be made. Otherwise it would only seem to be empty."""
    nearest = next((one for one in (folder, *folder.parents) if os.path.lexists(one)), None)
    if nearest is None or os.path.isdir(nearest):
        return ""
    return f"{nearest} is a file." if os.path.exists(nearest) else _broken_link(nearest)


def _broken_link(link: Path) -> str:
    return f"{link} is a link to {os.readlink(link)}, which does not exist. Mend or delete it."


def read_file(path: Path, *, mend: bool = False) -> BaselineFile:
    """A file that does not exist has no entries."""
    try:
        _check_size(size := path.stat().st_size)
        if not path.is_file():
            raise BaselineError("it is not a plain file.")
        try:
            if size > _END_BYTES:
                file_format.check_ends(*_ends_of(path))
            return file_format.loads(path.read_bytes())
        except MergeConflictError as conflict:
            if not mend:
                raise
            from pytest_torchmem.baselines.conflict_markers import mended

            return mended(path, conflict)
    except FileNotFoundError:
        if problem := _broken_link(path) if path.is_symlink() else why_unreachable(path.parent):
            raise _cannot("read", path, problem) from None
        return BaselineFile({})
    except OSError as error:
        raise _cannot("read", path, f"{error.strerror}.") from None
    except MemoryError:
        raise _cannot("read", path, "there is not enough memory for it.") from None
    except BaselineError as error:
        raise _cannot("read", path, str(error)) from None


def _has_markers(path: Path) -> bool:
    with suppress(OSError):
        if path.stat().st_size <= file_format.MAX_BYTES:
            return b"\n>>>>>>>" in path.read_bytes().replace(b"\0", b"")
    return False


def _ends_of(path: Path) -> tuple[str, str]:
    with path.open("rb") as stream:
        head = stream.read(_END_BYTES)
        stream.seek(max(0, path.stat().st_size - _END_BYTES))
        tail = stream.read()
    return _ascii_in(head), _ascii_in(tail)


def _ascii_in(data: bytes) -> str:
    """Enough to see JSON's structure, with or without a byte-order mark, in UTF-8 or UTF-16."""
    return data.decode("ascii", "ignore").replace("\0", "")


def write_file(path: Path, contents: BaselineFile) -> None:
    """Atomic: if the process is killed, either the old file or the new one is there, whole."""
    try:
        data = file_format.dumps(contents).encode()
        _check_size(len(data))
    except BaselineError as error:
        raise _cannot("write", path, str(error)) from None
    path = path.resolve()
    # Always the same name, so that the next write clears away what a killed one left.
    temporary = path.with_name(".torchmem.tmp")
    try:
        with temporary.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(OSError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def _check_size(size: int) -> None:
    if size > file_format.MAX_BYTES:
        found, most = BYTES.format_pair(size, file_format.MAX_BYTES)
        raise BaselineError(f"{found} is over the limit of {most}. Split its test module.")


def _cannot(verb: str, path: Path, why: str) -> BaselineError:
    return BaselineError(f"cannot {verb} {short_path(str(path))}: {why}")
