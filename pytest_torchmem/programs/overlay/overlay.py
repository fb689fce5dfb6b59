"""The overlay as the supervising process sees it, which is not itself under it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.programs.overlay import cleanup
from pytest_torchmem.virtual_gpu.build import cached_build, fingerprint, run_compiler

SOURCES = Path(__file__).parent / "csrc"
# libc's headers must neither rename the functions that we define, nor drop our checks for NULL.
FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-U_FORTIFY_SOURCE", "-U_FILE_OFFSET_BITS"]
FLAGS += [
    "-fno-delete-null-pointer-checks",
    "-ftls-model=initial-exec",
    "-shared",
    "-Wl,-Bsymbolic",
]

_LIBRARY = "overlay.so"
# These three are as in csrc/policy.c and its `enum place`.
_PLACES_SIZE = 65536
_WRITABLE, _TEMPORARY = b"2", b"3"


class Overlay:
    """One run's withheld writes. They are kept in `scratch`, whose path should be short."""

    def __init__(self, scratch: Path, writable: Sequence[Path] = ()) -> None:
        library = find_library(scratch)
        scratch = scratch.resolve()
        self._state, self._temporary = scratch / cleanup.HIDDEN, scratch / "tmp"
        self._working_directory = Path.cwd()
        for folder in (self._state / "staging", self._state / "created", self._temporary):
            folder.mkdir(parents=True)
        # The library finds its state by this name. A link, as `scratch` may not allow programs.
        (self._state / _LIBRARY).symlink_to(library)
        real = [Path("/dev"), Path("/proc"), Path("/sys"), *(one.resolve() for one in writable)]
        places = [_WRITABLE + bytes(folder).rstrip(b"/") for folder in real]
        places.append(_TEMPORARY + bytes(self._temporary))
        (self._state / "places").write_bytes(b"\0".join(places).ljust(_PLACES_SIZE, b"\0"))

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        preloaded = filter(None, (str(self._state / _LIBRARY), base.get("LD_PRELOAD")))
        return {
            **base,
            "LD_PRELOAD": ":".join(preloaded),
            "TMPDIR": str(self._temporary),
            # That store lies beside the `models--*` folders, where nothing marks it as a cache.
            "HF_HUB_DISABLE_SHARED_BLOBS": "1",
        }

    def discard(self) -> list[Path]:
        """Returns the outermost paths whose changes were withheld. All processes must be dead."""
        withheld = cleanup.withheld_paths(self._state)
        removed = cleanup.remove_companions(self._state, self._working_directory)
        cleanup.remove_tree(self._state)
        cleanup.remove_tree(self._temporary)
        paths = {*withheld, *removed}
        shown = (path for path in paths if not path.is_relative_to(self._temporary))
        return sorted(path for path in shown if paths.isdisjoint(path.parents))


def _unavailable(reason: str) -> MeasurementError:
    return MeasurementError(f"The overlay that protects your files from the program {reason}")


def find_library(scratch: Path) -> Path:
    """Builds it if need be. Raises if no overlay can be made in this folder."""
    if sys.platform != "linux" or "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        raise _unavailable("needs Linux with glibc.")
    if re.search(r"[\s:$]", str(scratch.resolve())):
        raise _unavailable(
            f"cannot use {scratch}, as LD_PRELOAD allows no space, colon or $ in a path. "
            "Set TMPDIR to another folder."
        )

    def build(folder: Path) -> None:
        sources = sorted(map(str, SOURCES.glob("*.c")))
        run_compiler(folder, *FLAGS, *sources, "-ldl", "-o", _LIBRARY, refusal=_unavailable)

    name = f"overlay-{fingerprint(sorted(SOURCES.glob('*.[ch]')), FLAGS)}"
    return cached_build(name, _LIBRARY, build, _unavailable) / _LIBRARY
