"""Python runs this as each process of the program starts, so it imports as little as it can."""

import os

from pytest_torchmem.virtual_gpu.import_hooks import after_import

ENVIRONMENT_VARIABLE = "PYTEST_TORCHMEM_RUN"
"""The path of the run's `RunFolder`."""


def start() -> None:
    """Called by pytest_torchmem_virtual_gpu.pth, which has already started the virtual GPU."""
    global _has_started
    # In a virtual environment, Python may read a .pth file twice.
    if not _has_started:
        _has_started = True
        folder = os.environ[ENVIRONMENT_VARIABLE]
        after_import("torch", lambda _: _follow(folder))


_has_started = False


def _follow(folder: str) -> None:
    from pytest_torchmem.programs.inside.follower import Follower

    Follower(folder).install()
