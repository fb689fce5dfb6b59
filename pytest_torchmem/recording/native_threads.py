"""The threads of this process as Linux lists them, with those that Python did not start."""

import os
from io import FileIO
from pathlib import Path

FOLDER = Path("/proc/self/task")
AT_WORK = (b"R", b"D")
"""The states of a thread that is not asleep."""


def ids() -> list[str]:
    return os.listdir(FOLDER)


def status(thread: str) -> tuple[bytes, bytes]:
    """A thread's name and state; both empty once it has ended.

    Reading releases the GIL, so a thread that needs it shows as running.
    """
    try:
        with FileIO(FOLDER / thread / "stat") as stat:  # The test may have mocked `open`.
            head, _, rest = stat.readall().rpartition(b") ")
    except OSError:
        return b"", b""
    return head.partition(b"(")[2], rest[:1]
