"""Keeps Python from exiting while autograd's threads still need it.

``backward()`` returns before the GPU's thread has dropped its task, which holds Python objects. If
that thread asks for the GIL once Python is finalizing, the process aborts. No kernel keeps a
program waiting on a virtual GPU, so on a busy core that is the usual end of a short script.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

_AT_WORK = re.compile(rb"\(pt_autograd_\d+\) [RD] ")
# A daemon thread may never stop giving them work.
_MOST_SECONDS = 5


def wait_until_idle() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while _any_at_work() and time.monotonic() < deadline:
        time.sleep(0.001)


def _any_at_work() -> bool:
    """Reading a file releases the GIL, so a thread that waits for that is not seen asleep."""
    for status in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # The thread has ended.
            if _AT_WORK.search(status.read_bytes()):
                return True
    return False
