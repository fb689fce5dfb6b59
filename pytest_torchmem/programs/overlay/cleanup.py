"""Reads what a run has left in the overlay's state, whose layout csrc/overlay.h describes."""

import codecs
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

HIDDEN = ".torchmem-overlay"

_TEXT_FILE, _APPENDED_LOG = "t", "a"
_SAMPLE_SIZE = 4096


def withheld_paths(state: Path, folder: Path = Path("/")) -> list[Path]:
    """The outermost paths under a real folder at which the program saw something else."""
    paths = []
    for upper in _entries(_upper(state, folder)):
        path = folder / upper.name
        if _is_folder(upper) and _read_link(upper / HIDDEN) == f"={path}":
            paths += withheld_paths(state, path)
        else:
            paths.append(path)
    return paths


def remove_companions(state: Path, working_directory: Path) -> list[Path]:
    """Removes the run's real text files that would make a withheld checkpoint seem to exist."""

    @cache
    def got_checkpoint(folder: Path) -> bool:
        return any(map(_holds_binary_file, _entries(_upper(state, folder))))

    def names_something_withheld(file: Path) -> bool:
        name = os.fsdecode(_sample(file)).strip()
        if not name or "\0" in name:
            return False
        named = (Path(os.path.realpath(base / name)) for base in (file.parent, working_directory))
        uppers = (_upper(state, path) for path in named)
        return any(os.path.lexists(one) and not os.path.lexists(one / HIDDEN) for one in uppers)

    removed = []
    # A folder comes after what it holds.
    for path, reason in sorted(_created(state), reverse=True):
        with suppress(OSError):
            if _is_folder(path):
                if got_checkpoint(path):
                    path.rmdir()
                    removed.append(path)
            elif reason in (_TEXT_FILE, _APPENDED_LOG):
                may_be_log = reason == _APPENDED_LOG or path.parent == working_directory
                is_companion = not may_be_log and got_checkpoint(path.parent)
                if is_companion or names_something_withheld(path):
                    path.unlink()
                    removed.append(path)
    return removed


def remove_tree(root: Path) -> None:
    """Also what the program has made read-only."""
    for parent, folders, _ in os.walk(root):
        for folder in filter(_is_folder, (Path(parent, name) for name in folders)):
            with suppress(OSError):
                folder.chmod(0o700)
    shutil.rmtree(root, ignore_errors=True)


def _created(state: Path) -> Iterator[tuple[Path, str]]:
    """The real entries that the run made, and why, if nothing has replaced them since."""
    for record in _entries(state / "created"):
        text = _read_link(record)
        with suppress(OSError):
            if record.name.startswith(f"{os.lstat(text[1:]).st_ino}-"):
                yield Path(text[1:]), text[0]


def _holds_binary_file(upper: Path) -> bool:
    if _is_folder(upper):
        # Not a real folder that the run merely wrote into.
        is_new = not os.path.lexists(upper / HIDDEN)
        return is_new and any(map(_holds_binary_file, _entries(upper)))
    if os.path.islink(upper) or not os.path.isfile(upper):
        return False
    sample = _sample(upper)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample)
    except UnicodeDecodeError:
        return True
    return b"\0" in sample


def _upper(state: Path, path: Path) -> Path:
    return state / "upper" / path.relative_to("/")


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in folder.iterdir() if path.name != HIDDEN]
    return []


def _read_link(path: Path) -> str:
    with suppress(OSError):
        return os.readlink(path)
    return ""


def _sample(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_SAMPLE_SIZE)
    return b""
