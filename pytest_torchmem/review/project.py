"""Finds the baseline directory as pytest would, without importing pytest."""

import argparse
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# pytest depends on these parsers, and reads the same files with them.
import iniconfig

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

from pytest_torchmem.baselines.directory import DEFAULT_DIRECTORY, configured_directory, typed_path
from pytest_torchmem.errors import SettingError

_SETTING = "torchmem_baseline_dir"
# In pytest's order, with its section of each. Its own files count even without that section.
_OWN_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
_SECTIONS = {
    **dict.fromkeys(_OWN_FILES, "pytest"),
    "pyproject.toml": "tool",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}


def find_directories(start: Path) -> tuple[Path, Path]:
    """The root directory and the baseline directory of a run of pytest in ``start``."""
    root, settings = _root_of(start)
    flags = _flags_in(settings.get("addopts", ""), os.environ.get("PYTEST_ADDOPTS", ""))
    if flags.torchmem_baseline_dir:
        return root, typed_path(start, flags.torchmem_baseline_dir)
    overrides = dict(one.split("=", 1) for one in flags.override_ini if "=" in one)
    setting = (settings | overrides).get(_SETTING)
    try:
        if not isinstance(setting, str | int | float | None):
            raise SettingError("write it as one quoted text.")
        return root, configured_directory(root, None if setting is None else str(setting))
    except SettingError as error:
        raise SettingError(f"{_SETTING}: {error}") from None


def _root_of(start: Path) -> tuple[Path, dict[str, Any]]:
    folders = (start, *start.parents)
    for path in (folder / name for folder in folders for name in _SECTIONS):
        if os.path.isfile(path) and (settings := _settings_in(path)) is not None:
            return path.parent, settings
    for name in ("pyproject.toml", "setup.py"):
        for folder in folders:
            if os.path.isfile(folder / name):
                return folder, {}
    # The root is then wherever pytest was started, which only the baselines can tell.
    for folder in folders:
        if os.path.isdir(folder / DEFAULT_DIRECTORY):
            return folder, {}
        if os.path.lexists(folder / ".git"):
            break
    return start, {}


def _settings_in(path: Path) -> dict[str, Any] | None:
    """``None`` if the file is not pytest's configuration."""
    section = _SECTIONS[path.name]
    try:
        if path.suffix != ".toml":
            found: Any = iniconfig.IniConfig(str(path)).sections.get(section)
        else:
            found = tomllib.loads(path.read_text(encoding="utf-8")).get(section)
        if path.name == "pyproject.toml":
            table = (found or {}).get("pytest", {})
            found = table.get("ini_options", table or None)
        if found is None:
            return {} if path.name in _OWN_FILES else None
        return dict(found)
    except (OSError, ValueError, TypeError, AttributeError, iniconfig.ParseError) as error:
        raise SettingError(f"cannot read pytest's configuration in {path}: {error}") from None


def _flags_in(*sources: object) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--torchmem-baseline-dir")
    parser.add_argument("-o", "--override-ini", action="append", default=[])
    flags = parser.parse_args([])
    for source in sources:
        # pytest itself complains of these.
        with suppress(ValueError, argparse.ArgumentError):
            words = source if isinstance(source, list) else shlex.split(str(source))
            parser.parse_known_args(list(map(str, words)), flags)
    return flags
