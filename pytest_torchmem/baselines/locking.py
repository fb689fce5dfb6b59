"""A lock between processes that leaves no file behind for users to commit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TIMEOUT = 120  # Seconds.


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Raises ``TimeoutError`` if another process never lets go."""
    # It brings in asyncio and sqlite3, which a run that writes nothing should not pay for.
    from filelock import FileLock

    lock = FileLock(path, timeout=_TIMEOUT)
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
