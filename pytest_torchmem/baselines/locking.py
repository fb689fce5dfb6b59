"""The lock by which runs that write to one folder take turns."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_LOCK_TIMEOUT = 120  # Seconds.


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """A lock between processes that leaves no file behind. It may raise ``TimeoutError``."""
    # filelock brings in asyncio and sqlite3, which a run that writes nothing should not pay for.
    from filelock import FileLock

    lock = FileLock(path, timeout=_LOCK_TIMEOUT)
    while True:
        # A lock on a file that its last holder has just deleted keeps nobody out. If the file
        # that we hold open is still at the path afterwards, it is the one that got locked.
        with _opened_in_new_folder(path) as pinned, suppress(FileNotFoundError):
            lock.acquire()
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


def _opened_in_new_folder(path: Path, attempts: int = 10) -> BinaryIO:
    """Another run may delete the folder, for being empty, just after it was made."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except (FileNotFoundError, FileExistsError):
        if not attempts:
            raise
        return _opened_in_new_folder(path, attempts - 1)
