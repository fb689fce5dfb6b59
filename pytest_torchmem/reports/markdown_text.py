"""Keeps users' text from being read as Markdown.

It always goes in a code span or block. Escaping it with backslashes would not stop GitHub's
mentions, issue links and emoji.
"""

import re

from pytest_torchmem.text.tables import printable, shorten

# GitHub's limit is 65,536 characters. Bytes are never fewer, and a bot may add a line of its own.
MAX_BYTES = 65_000


def code_span(text: str, width: int) -> str:
    text = shorten(printable(text), width)
    ticks = backticks_for(text, 1)
    # Markdown takes one space off each end, which keeps the text's own backticks and spaces apart.
    space = " " if text != text.strip("` ") else ""
    return f"{ticks}{space}{text}{space}{ticks}"


def backticks_for(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
