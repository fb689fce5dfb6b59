"""Gives a program a copy-on-write view of the file system, so that its saving destroys nothing.

`csrc` is the library that each of its processes preloads. `overlay` sets a run up and `cleanup`
ends it. `hooks` tells the library what only Python knows, such as that a file is a checkpoint.
"""

from pytest_torchmem.programs.overlay.hooks import install
from pytest_torchmem.programs.overlay.overlay import Overlay

__all__ = ["Overlay", "install"]
