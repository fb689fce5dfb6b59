"""Compiles the stand-in for the CUDA libraries, once for each build of torch.

The file overlay of ``torchmem run`` is compiled and cached by the same functions.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.virtual_gpu.installation import (
    CudaInstallation,
    find_installation,
    unavailable,
)

DRIVER = "libcuda.so.1"
ALIASES = "aliases"
"""A folder of empty libraries that bear the sonames of NVIDIA's and lead to the stand-in."""

_DRIVER_ALIASES = ("libcuda.so", "libnvidia-ml.so", "libnvidia-ml.so.1")
_PACKAGE = Path(__file__).parent
_SOURCES = _PACKAGE / "csrc"
_GENERATORS = ("build.py", "elf.py", "installation.py", "stub_rules.py", "stubs.py")
_FLAGS = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fPIC", "-pthread"]
# $CC may hold options for the linker, of which clang warns when it only compiles.
_FLAGS += ["-Wno-unused-command-line-argument"]
# The headers of these types need nvcc's own, so we define their include guards.
_SKIPPED_HEADERS = ("-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__", "-D__CUDA_FP8_H__")

Refusal = Callable[[str], MeasurementError]
"""Makes the error from the rest of a sentence, such as "needs a C compiler"."""


def build_libraries() -> Path:
    """Returns the folder in the user's cache that holds the stand-in, and builds it if need be."""
    installation = find_installation()
    sources = (*sorted(_SOURCES.rglob("*.[ch]")), *(_PACKAGE / name for name in _GENERATORS))
    name = f"virtual-gpu-{fingerprint(sources, installation.versions)}"
    return cached_build(name, DRIVER, lambda folder: _compile(installation, folder), unavailable)


def cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    return cache / "pytest-torchmem"


def fingerprint(sources: Iterable[Path], versions: object = None) -> str:
    # A home folder may be shared by machines with different processors or C libraries.
    machine = (os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"))
    digest = hashlib.sha256(repr((versions, machine)).encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def cached_build(name: str, product: str, build: Callable[[Path], None], refusal: Refusal) -> Path:
    """Returns the cache's folder of this name, which `build` fills unless it has the product."""
    folder = cache_folder() / name
    if not os.path.isfile(folder / product):
        try:
            _build_once(folder, product, build)
        except OSError as error:
            raise refusal(
                f"needs a cache that it can write to, and {folder.parent} is not one ({error}). "
                "Set XDG_CACHE_HOME to another folder."
            ) from error
    return folder


def _build_once(folder: Path, product: str, build: Callable[[Path], None]) -> None:
    # Importing filelock takes longer than loading a cached build.
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if (folder / product).is_file():
            return
        # The rename is atomic, so a process that takes no lock never sees half of a build.
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as scratch:
            built = Path(scratch, "built")
            built.mkdir()
            build(built)
            shutil.rmtree(folder, ignore_errors=True)
            built.rename(folder)


def _compile(installation: CudaInstallation, folder: Path) -> None:
    from pytest_torchmem.virtual_gpu.elf import exported_functions
    from pytest_torchmem.virtual_gpu.stub_rules import LIBRARIES
    from pytest_torchmem.virtual_gpu.stubs import write_stubs

    headers = [name for library in LIBRARIES for name in library.headers]
    for header in headers:
        if not installation.find(f"include/{header}"):
            raise unavailable(
                f"needs {header}, from the nvidia-* packages that pip installs with torch. "
                "Install torch from PyPI with its dependencies."
            )
    files = (name for library in LIBRARIES for name in library.files)
    replaced = [path for name in files if (path := installation.find(f"lib/{name}.so.*"))]
    exported = [name for path in replaced for name in exported_functions(path)]
    # Code built with `--default-stream per-thread` calls the same functions by these names.
    per_thread = [f"-Wl,--defsym,{n}={n[:-5]}" for n in exported if n.endswith(("_ptsz", "_ptds"))]

    includes = (f"-I{_SOURCES}", *(f"-isystem{one}/include" for one in installation.folders))
    flags = (*_FLAGS, *_SKIPPED_HEADERS, *includes)
    (folder / "headers.c").write_text("".join(f"#include <{one}>\n" for one in headers))
    declarations = run_compiler(folder, *flags, "-E", "-P", "headers.c")
    (folder / "stubs.c").write_text(write_stubs(declarations, exported))
    run_compiler(folder, *flags, "-O0", "-c", "stubs.c")
    sources = sorted(map(str, _SOURCES.glob("*.c")))
    link = ("-shared", "-Wl,-Bsymbolic", f"-Wl,-soname,{DRIVER}", *per_thread, "-ldl", "-lm")
    run_compiler(folder, *flags, "-O1", *sources, "stubs.o", *link, "-o", DRIVER)
    # Triton links with `-lcuda`.
    (folder / "libcuda.so").symlink_to(DRIVER)
    (folder / "headers.c").unlink()
    (folder / "stubs.o").unlink()
    _link_aliases(folder, [*_DRIVER_ALIASES, *(path.name for path in replaced)])


def _link_aliases(folder: Path, sonames: list[str]) -> None:
    (folder / ALIASES).mkdir()
    for index, soname in enumerate(sonames):
        # The file has another name because torch, on seeing "libcudart.so" in /proc/self/maps,
        # loads the real libraries by path. It also expects a symbol version named as the soname.
        (folder / "version.map").write_text(f"{soname.replace('-', '_')} {{}};")
        link = ("-shared", "-Wl,--version-script,version.map", f"-Wl,-soname,{soname}", "-o")
        run_compiler(folder, *link, f"{ALIASES}/{index}.so", "-Wl,--no-as-needed", DRIVER)
    (folder / "version.map").unlink()


def run_compiler(folder: Path, *arguments: str, refusal: Refusal = unavailable) -> str:
    name, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    compiler = shutil.which(name)
    if compiler is None:
        raise refusal(
            f"needs a C compiler, and `{name}` was not found. Install gcc or clang, or set CC."
        )
    command = [os.path.abspath(compiler), *options, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise refusal(
            f"needs a working C compiler, and `{name}` failed:\n{done.stderr[:2000].strip()}\n"
            "Install gcc or clang with the C library's headers, or set CC."
        )
    return done.stdout
