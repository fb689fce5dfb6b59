"""How a test is named: in the baseline directory, and on a command line."""

import os
import shlex
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_torchmem.multiprocess.ranks import launched_rank, plays_first_rank

# An update must see the same baselines and tolerances as the run that failed.
_REPEATED_OPTIONS = {
    "inifilename": "--config-file",
    "rootdir": "--rootdir",
    "torchmem_baseline_dir": "--torchmem-baseline-dir",
    "torchmem_gpu": "--torchmem-gpu",
    "torchmem_world_size": "--torchmem-world-size",
    "torchmem_value_limit": "--torchmem-value-limit",
    "torchmem_tolerance": "--torchmem-tolerance",
}
CONFIG_FILES = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg", "setup.py"),
)
_ABOVE_TESTS = (pytest.Session, pytest.Directory, pytest.File)

NAME_AS_COLLECTED = pytest.StashKey[str]()
"""A plugin may rename a test after collection, but pytest selects it by its original name."""


class FileLocation(NamedTuple):
    """Where a test file is, as a path that is the same on every machine."""

    path: str
    """From the root directory or, for a file outside it, from above its top package."""
    in_project: bool


def location_of(node: pytest.Item | pytest.Collector) -> FileLocation:
    return _location_of(node.path, node.config.rootpath)


@lru_cache(maxsize=16)
def _location_of(path: Path, root: Path) -> FileLocation:
    # A virtual environment is often under the root directory, yet no part of the project.
    for folder in takewhile(lambda folder: folder != root, path.parents):
        if folder.name in ("site-packages", "dist-packages"):
            return FileLocation(path.relative_to(folder).as_posix(), in_project=False)
    if path.is_relative_to(root):
        return FileLocation(path.relative_to(root).as_posix(), in_project=True)
    above = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    return FileLocation(path.relative_to(above).as_posix(), in_project=False)


def name_in_file(node: pytest.Item | pytest.Collector) -> str:
    """Such as ``TestNet::test_step[2]``. The node id will not do: xdist may append a group."""
    inside = (n for n in node.listchain() if not isinstance(n, _ABOVE_TESTS))
    return "::".join(n.stash.get(NAME_AS_COLLECTED, n.name) for n in inside)


def command_for(item: pytest.Item, *flags: str) -> str:
    """A command that runs this test alone, from where pytest was started, in a POSIX shell."""
    config, location = item.config, location_of(item)
    options = {flag: config.getoption(name) for name, flag in _REPEATED_OPTIONS.items()}
    words = list(flags)
    if isinstance(item, pytest.DoctestItem):
        suffix = item.path.suffix
        words.append("--doctest-modules" if suffix == ".py" else f"--doctest-glob=*{suffix}")
    if config.getoption("pyargs") and not location.in_project:
        file = location.path.removesuffix(".py").replace("/", ".")
        words.append("--pyargs")
    else:
        file = as_typed(item.path, config)
        file = f"./{file}" if file.startswith(("-", "@")) else file
        if _would_move_root(item.path, config.rootpath):
            options["--rootdir"] = as_typed(config.rootpath, config)
            options["--config-file"] = config.inipath and as_typed(config.inipath, config)
    words += [f"{flag}={value}" for flag, value in options.items() if value]
    words += [f"--torchmem-notes={entry}" for entry in config.getoption("torchmem_notes") or ()]
    for override in config.getoption("override_ini") or ():
        if override.startswith("torchmem_"):
            words.append(f"--override-ini={override}")
    # Always quoted, so that the id is easy to pick out and safe to edit.
    test = "'" + f"{file}::{name_in_file(item)}".replace("'", "'\"'\"'") + "'"
    return f"{_launcher()} {test} {shlex.join(words)}"


def _launcher() -> str:
    """Each rank has its own baseline, so an update must start them all again."""
    rank, per_node = launched_rank(), os.environ.get("LOCAL_WORLD_SIZE")
    if rank is None or "TORCHELASTIC_RUN_ID" not in os.environ or plays_first_rank():
        return "pytest"
    nodes = "" if per_node == str(rank.world_size) else " ..."
    return f"torchrun --nproc-per-node={per_node}{nodes} -m pytest"


def as_typed(path: Path, config: pytest.Config) -> str:
    try:
        return Path(os.path.relpath(path, config.invocation_params.dir)).as_posix()
    except ValueError:  # On another drive.
        return path.as_posix()


def _would_move_root(path: Path, root: Path) -> bool:
    """pytest looks for its root directory upwards from the files that it is given."""
    between = takewhile(lambda folder: folder != root, path.parents)
    return not path.is_relative_to(root) or any(
        (folder / name).exists() for folder in between for name in CONFIG_FILES
    )
