"""Finds the CUDA headers and libraries that pip installed with torch, without importing torch."""

import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from pytest_torchmem.errors import MeasurementError


@dataclass(frozen=True)
class CudaInstallation:
    """The CUDA build of torch in this environment."""

    versions: tuple[str, ...]
    """Torch's version file and the names of NVIDIA's packages, which identify the build."""
    folders: tuple[Path, ...]
    """The folders of NVIDIA's packages, each with an `include` and a `lib`."""

    def find(self, pattern: str) -> Path | None:
        return next((path for one in self.folders for path in sorted(one.glob(pattern))), None)


def unavailable(reason: str) -> MeasurementError:
    return MeasurementError(
        f"The virtual GPU {reason} `torchmem.simulate()` predicts GPU memory without it."
    )


def find_installation() -> CudaInstallation:
    if sys.platform != "linux":
        raise unavailable(f"needs Linux, and this is {sys.platform}.")
    version_file = next((one / "version.py" for one in _package_folders("torch")), None)
    version = version_file.read_text() if version_file and version_file.is_file() else ""
    cuda = re.search(r"^cuda\b.*= ['\"](\d+)\.", version, re.MULTILINE)
    if cuda is None or cuda[1] not in ("12", "13"):
        found = f"is built for CUDA {cuda[1]}" if cuda else "has no CUDA"
        raise unavailable(
            f"needs torch's CUDA 12 or CUDA 13 build, and the torch in this environment {found}. "
            "`pip install torch` from PyPI gives that build, and needs no GPU."
        )
    # torch links to the `nvidia` folder beside it, and otherwise looks for one on sys.path.
    beside_torch = (one.parent / "nvidia" for one in _package_folders("torch"))
    roots = dict.fromkeys([*beside_torch, *_package_folders("nvidia")])
    # CUDA 13's packages share the folder `cu13`, and CUDA 12's have one each. An upgrade of torch
    # leaves both behind, so the order decides.
    folders = sorted(
        (include.parent for root in roots for include in root.glob("*/include")),
        key=lambda one: (
            one.name != f"cu{cuda[1]}",
            bool(re.fullmatch(r"cu\d+", one.name)),
            one.name,
        ),
    )
    packages = sorted(one.name for root in roots for one in root.parent.glob("nvidia*-info"))
    return CudaInstallation((version, *packages), tuple(folders))


def _package_folders(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(one) for one in (spec and spec.submodule_search_locations) or ()]
