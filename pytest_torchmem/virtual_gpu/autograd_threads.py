"""Keeps Python from exiting while autograd's threads still need it.

``backward()`` returns before the GPU's thread has dropped its task, which holds Python objects. If
that thread asks for the GIL once Python is finalizing, the process aborts. No kernel keeps a
program waiting on a virtual GPU, so on a busy core that is the usual end of a short script.
"""

import time

from pytest_torchmem.recording import native_threads

_NAME = b"pt_autograd_"
# A daemon thread may never stop giving them work.
_MOST_SECONDS = 5


def wait_until_idle() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while _any_at_work() and time.monotonic() < deadline:
        time.sleep(0.001)


def _any_at_work() -> bool:
    if not native_threads.FOLDER.is_dir():
        return False
    threads = map(native_threads.status, native_threads.ids())
    return any(
        name.startswith(_NAME) and state in native_threads.AT_WORK for name, state in threads
    )
