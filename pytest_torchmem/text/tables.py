"""Plain-text tables, and fitting users' names and paths into them."""

import linecache
import re
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from tabulate import tabulate

from pytest_torchmem.notes import MADE_UP_VALUE, Note, with_code


def table(rows: Iterable[Sequence[str]], align: str, headers: Sequence[str] = ()) -> list[str]:
    """The lines of a table. ``align`` has a ``<`` or a ``>`` for each column."""
    if not (cells := [[printable(cell) for cell in row] for row in rows]):
        # tabulate 0.9.0 cannot align the columns of no rows.
        return tabulate([], headers=headers, tablefmt="plain").split("\n")
    text = tabulate(
        cells,
        headers=headers,
        tablefmt="plain",
        colalign=["left" if side == "<" else "right" for side in align],
        disable_numparse=True,
    )
    return [line.rstrip() for line in text.split("\n")]


def note_lines(notes: Iterable[str]) -> list[str]:
    return [line for note in notes for line in wrap(f"note: {with_code(note)}", 78)]


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Never at a hyphen, so that a flag or a note's code can be copied whole."""
    return textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)


def printable(text: str) -> str:
    """Users' text with its line breaks and terminal escapes made visible."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    """Cuts out the middle, since names in a list tend to differ at their ends."""
    if len(text) <= width:
        return text
    head = (width - 2) // 3
    return f"{text[:head]}..{text[head + 2 - width :]}"


def short_path(filename: str) -> str:
    """A path from the working directory, or from the root of the installed package."""
    if installed := re.fullmatch(r".*[\\/](?:site|dist)-packages[\\/](.*)", filename):
        return installed[1]
    # It may be elsewhere, or a test may have deleted the working directory.
    with suppress(ValueError, OSError):
        return str(Path(filename).relative_to(Path.cwd()))
    return filename


def made_up_value(line: tuple[str, int] | None) -> Note:
    """The note for a read at this file and line."""
    return MADE_UP_VALUE.format(reader=f"{short_path(line[0])}:{line[1]}" if line else "The code")


def layer_label(name: str, class_name: str) -> str:
    return f"{name or '(model)'} ({class_name})"


def listed(names: Sequence[str], most: int) -> str:
    """Such as "a and b", or "a, b and 3 more"."""
    *first, last = [*names[:most], f"{len(names) - most} more"] if len(names) > most else names
    return f"{', '.join(first)} and {last}" if first else last


def place_of(filename: str | None, lineno: int | None) -> str:
    return f"{short_path(filename)}:{lineno}" if filename else ""


def quoted_line(filename: str, lineno: int) -> str:
    """Its place and its text."""
    text = shorten(linecache.getline(filename, lineno).strip(), 100)
    return f"{place_of(filename, lineno)}  {text}".rstrip()
