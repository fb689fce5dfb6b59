"""Writes a report in the format that its path's suffix names."""

import errno
import tempfile
from importlib import import_module
from pathlib import Path

from pytest_torchmem.reports.contents import Report
from pytest_torchmem.reports.formats import RENDERERS
from pytest_torchmem.text.tables import printable, short_path


def write_report(path: Path, report: Report) -> None:
    renderer = import_module(f"pytest_torchmem.reports.{RENDERERS[path.suffix.lower()]}")
    data = renderer.render(report).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def try_writing(path: Path) -> None:
    """Fails now rather than after the run, and leaves nothing behind for a dry run."""
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if nearest == path:
        path.open("ab").close()
    elif nearest.is_dir():
        tempfile.TemporaryFile(dir=nearest).close()
    else:
        raise OSError(errno.ENOTDIR, f"{shown(nearest)} is not a directory")


def cannot_write(path: Path, error: OSError) -> str:
    return f"cannot write {shown(path)}: {error.strerror or error}."


def shown(path: Path) -> str:
    return printable(short_path(str(path)))
