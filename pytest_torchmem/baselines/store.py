"""Reads the directory of baseline files, and changes it safely."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_torchmem.baselines import file_format
from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.file_format import BaselineFile
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.text.tables import short_path
from pytest_torchmem.text.units import BYTES

_LOCK = ".torchmem.lock"
_LOCK_TIMEOUT = 120  # Seconds.


class BaselineStore:
    """Files are named by their path inside the directory, and read once."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._contents: dict[str, BaselineFile | str] = {}
        self._tests: dict[str, dict[str, dict[EntryKey, Entry]]] = {}
        self._devices: dict[str | None, bool] = {}

    def files(self) -> list[str]:
        paths = self.directory.rglob("*.json")
        return sorted(path.relative_to(self.directory).as_posix() for path in paths)

    def contents(self, file: str) -> BaselineFile:
        if file not in self._contents:
            try:
                self._contents[file] = _read(self.directory / file)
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
            paths = (self.directory / file for file in self.files())
            self._devices[device] = any(_may_cover(path, device) for path in paths)
        return self._devices[device]

    def apply(
        self, file: str, add: Mapping[EntryKey, Entry], remove: Set[EntryKey], test_file: str | None
    ) -> None:
        """Keeps all other entries, also those that another run has written meanwhile."""
        path = self.directory / file
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with _locked(self.directory / _LOCK):
                old = _read(path)
                entries = {k: e for k, e in old.entries.items() if k not in remove} | dict(add)
                if entries == old.entries:
                    return
                if entries:
                    test_file = test_file if add else old.test_file
                    _write(path, file_format.dumps(BaselineFile(entries, test_file)).encode())
                else:
                    self._delete(path)
        except TimeoutError:
            raise _cannot("write", path, f"another run does not let go of {_LOCK}.") from None
        except OSError as error:
            raise _cannot("write", path, f"{error.strerror or error}.") from None

    def _delete(self, path: Path) -> None:
        path.unlink()
        with suppress(OSError):
            while (path := path.parent) != self.directory:
                path.rmdir()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """A lock between processes that leaves no file behind. It may raise ``TimeoutError``."""
    # filelock brings in asyncio and sqlite3, which a run that writes nothing should not pay for.
    from filelock import FileLock

    lock = FileLock(path, timeout=_LOCK_TIMEOUT)
    while True:
        # A lock on a file that its last holder has just deleted keeps nobody out. If the file
        # that we hold open is still at the path afterwards, it is the one that got locked.
        with path.open("ab") as pinned:
            lock.acquire()
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(pinned.fileno()), path.stat()):
                    break
        lock.release()
    try:
        yield
    finally:
        # Windows refuses while the file is open; there, filelock deletes it.
        with suppress(OSError):
            path.unlink()
        lock.release()


def _read(path: Path) -> BaselineFile:
    try:
        _check_size(path.stat().st_size)
        if not path.is_file():
            raise BaselineError("it is not a plain file.")
        return file_format.loads(path.read_bytes())
    except FileNotFoundError:
        return BaselineFile({})
    except OSError as error:
        raise _cannot("read", path, f"{error.strerror}.") from None
    except BaselineError as error:
        raise _cannot("read", path, str(error)) from None


def _write(path: Path, data: bytes) -> None:
    """Atomic: if the process is killed, either the old file or the new one is there, whole."""
    try:
        _check_size(len(data))
    except BaselineError as error:
        raise _cannot("write", path, str(error)) from None
    path = path.resolve()
    # Always the same name, so that the next write clears away what a killed one left.
    temporary = path.with_name(".torchmem.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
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


def _may_cover(path: Path, device: str | None) -> bool:
    try:
        return any(device in (None, key.device) for key in _read(path).entries)
    except BaselineError:
        # A damaged baseline must still make a missing entry fail. Other JSON, which a folder
        # of this name often holds in a research project, is ignored.
        if path.is_file():
            with suppress(OSError), path.open("rb") as stream:
                return file_format.VERSION_KEY.encode() in stream.read(2**20)
        return False
