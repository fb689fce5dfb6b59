"""``torchmem merge``."""

import os
from pathlib import Path

from pytest_torchmem.baselines.file_format import BaselineFile
from pytest_torchmem.baselines.merging import conflicts_in, merge_files
from pytest_torchmem.baselines.store import read_file, write_file
from pytest_torchmem.cli.output import say
from pytest_torchmem.errors import BaselineError
from pytest_torchmem.reports.files import cannot_write
from pytest_torchmem.reports.review.diff_report import entry_label
from pytest_torchmem.review.snapshots import Place
from pytest_torchmem.text.tables import printable

_MOST_NAMED = 10


def merge_into_ours(base_path: Path, ours_path: Path, theirs_path: Path) -> int:
    base = BaselineFile({}) if _is_empty(base_path) else _read("BASE", base_path)
    ours, theirs = _read("OURS", ours_path), _read("THEIRS", theirs_path)
    merged = merge_files(base, ours, theirs)
    if merged != ours:
        try:
            write_file(ours_path, merged)
        except OSError as error:
            raise BaselineError(cannot_write(ours_path, error)) from None
    if keys := conflicts_in(merged):
        file = f"{merged.test_file}::" if merged.test_file else ""
        names = [printable(entry_label(file + key.test, Place("", key))) for key in keys]
        if more := len(names[_MOST_NAMED:]):
            names[_MOST_NAMED:] = [f"and {more} more"]
        first = (
            "both sides changed these baselines. Record them again with pytest --torchmem-update:"
        )
        say(first, [f"  {name}" for name in names])
    return 0


def _is_empty(path: Path) -> bool:
    """git gives such a base if both sides have added the file."""
    return os.path.exists(path) and not os.path.isdir(path) and not os.path.getsize(path)


def _read(role: str, path: Path) -> BaselineFile:
    try:
        if not os.path.lexists(path):
            raise BaselineError(f"there is no file {path}.")
        return read_file(path)
    except BaselineError as error:
        problem = str(error).partition(" Mend the file")[0]
        raise BaselineError(f"{role}: {problem} Nothing was merged.") from None
