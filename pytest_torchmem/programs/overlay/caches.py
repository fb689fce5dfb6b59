"""Where libraries keep their downloads and builds, which the next run should find again."""

import os
from pathlib import Path

from pytest_torchmem.virtual_gpu.build import cache_folder


def cache_folders() -> list[Path]:
    """As the environment has them now. The library knows the others by their names."""
    cache = cache_folder().parent
    hugging_face = _folder("HF_HOME", cache / "huggingface")
    folders = [
        cache_folder(),
        _folder("HF_HUB_CACHE", _folder("HUGGINGFACE_HUB_CACHE", hugging_face / "hub")),
        _folder("HF_XET_CACHE", hugging_face / "xet"),
        _folder("HF_MODULES_CACHE", hugging_face / "modules"),
        _folder("TORCH_HOME", cache / "torch") / "hub",
        _folder("TORCH_EXTENSIONS_DIR", cache / "torch_extensions"),
        _folder("TRITON_CACHE_DIR", _folder("TRITON_HOME", Path("~")) / ".triton" / "cache"),
    ]
    # A variable may name a folder that holds the project too, or the datasets library's cache.
    others = [Path(), Path("~"), _folder("HF_DATASETS_CACHE", hugging_face / "datasets")]
    return [
        folder
        for folder in map(_real, folders)
        if not any(_real(other).is_relative_to(folder) for other in others)
    ]


def _folder(variable: str, default: Path) -> Path:
    return Path(os.path.expandvars(os.environ.get(variable) or default))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
