"""Whose a source file is: an installed library's, the standard library's, or else the user's.

A folder's name says nothing about that, so Python is asked where it keeps each.
"""

import copy
import os
import site
import sys
import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path

# sysconfig may know it by another path than imports do, as with Homebrew.
_STANDARD_LIBRARY = Path(os.path.realpath(copy.__file__)).parent
# On Windows, site also lists the prefix, which may be the user's project.
_SITE_FOLDERS = {
    Path(os.path.realpath(folder))
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        *map(sysconfig.get_path, ("purelib", "platlib")),
    )
    if folder not in site.PREFIXES
}


@cache
def is_installed(filename: str) -> bool:
    """An editable install is not: its files are the user's."""
    if not os.path.isabs(filename):
        return False
    # Installers may link each file to a store elsewhere, so the file itself is not resolved.
    for inside in (path := Path(filename), *path.parents[:-1]):
        folder = _resolved(inside.parent)
        if folder in _SITE_FOLDERS or inside.name in _installed_names(folder):
            return True
    return False


@cache
def is_standard_library(filename: str) -> bool:
    if not os.path.isabs(filename):
        return filename.startswith("<frozen ")
    inside = Path(os.path.realpath(filename)).is_relative_to(_STANDARD_LIBRARY)
    return inside and not is_installed(filename)


@cache
def _resolved(folder: Path) -> Path:
    return Path(os.path.realpath(folder))


@cache
def _installed_names(folder: Path) -> frozenset[str]:
    """What an installer has put in this folder of the import path, as ``pip --target`` does."""
    if folder not in (_resolved(Path(entry)) for entry in sys.path if os.path.isabs(entry)):
        return frozenset()
    # `Distribution.files` would take seconds, as it looks for each file.
    records = (one.read_text("RECORD") for one in metadata.distributions(path=[str(folder)]))
    lines = (line for record in records if record for line in record.splitlines())
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)
