"""Finds baselines that were recorded with another root directory than this run has.

pytest takes its root from the paths that it is given, so ``pytest pkg_a`` may look for baselines
in another place than ``pytest`` does. Every measurement would then pass as new.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from pytest_torchmem.baselines.entries import file_for
from pytest_torchmem.baselines.store import BaselineStore, holds_baselines
from pytest_torchmem.plugin.node_ids import CONFIG_FILES, as_typed, location_of

# One pattern for ini and TOML. It only suggests where to look, so a false match does no harm.
_SETTING = re.compile(r"""^\s*torchmem_baseline_dir\s*[=:]\s*["']?([^"'\n]+)""", re.MULTILINE)


def refuse_misplaced_files(store: BaselineStore, items: Iterable[pytest.Item]) -> None:
    """Fails the tests that have no baseline file here, but have one under another root."""
    directories_of = cache(_baseline_directories)
    for path, item in {item.path: item for item in items}.items():
        config, file = item.config, file_for(location_of(item).path)
        if holds_baselines(store.directory / file):
            continue
        for root in (folder for folder in path.parents if folder != config.rootpath):
            name = file_for(path.relative_to(root).as_posix())
            for directory in directories_of(root):
                if holds_baselines(directory / name):
                    store.refuse(file, _message(config, root, directory / name))


def _baseline_directories(root: Path) -> list[Path]:
    return [root / name for name in (*_configured_in(root), "baselines")]


def _configured_in(folder: Path) -> Iterator[str]:
    for name in CONFIG_FILES:
        with suppress(OSError):
            text = (folder / name).read_text(encoding="utf-8", errors="replace")
            yield from (found.strip().replace("\\", "/") for found in _SETTING.findall(text))


def _message(config: pytest.Config, root: Path, found: Path) -> str:
    return (
        f"this test's baselines are in {as_typed(found, config)}, which this run does not read: "
        f"they were recorded with the root directory {root}, and pytest has now chosen "
        f"{config.rootpath}.\n\nGive pytest the configuration file of the first with -c, or that "
        "directory with --rootdir. To keep a second set of baselines, run --torchmem-update."
    )
