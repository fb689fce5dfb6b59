"""Finds the line that seems to store a tensor in its holder, by the text of the lines that ran."""

import linecache
import re
from collections.abc import Callable, Collection, Sequence

from pytest_torchmem.events import SourceLine
from pytest_torchmem.measurement import Source, caller_of
from pytest_torchmem.source_files import is_installed

INDEX = re.compile(r"""\[('[^']*'|"[^"]*"|[^\]]*)\]""")
_ADDS = r"\.(append|appendleft|extend|add|insert|put|put_nowait|setdefault|update)\("
# What is still empty after the line has not been given the tensor by it.
_EMPTY = r"(\[\]|\{\}|(\w+\.)*((list|dict|set|deque|[A-Z]\w*)\(\)|defaultdict\(\w*\)))\s*(#|$)"
_STORES = rf"\s*(\[.*\]\s*)?({_ADDS}|[+|]?=(?!=|\s*{_EMPTY}))"
_MANGLED = re.compile(r"^_[A-Za-z]\w*?(?=__)")


def storing_lines(
    path: str, variables: Sequence[str], lines_run: Collection[SourceLine]
) -> Callable[[Source], SourceLine | None]:
    """For a tensor's source, the nearest line that assigns or adds to a name on the path."""
    texts = {line: linecache.getline(*line) for line in lines_run}
    # The list that grows, or else the attribute or variable that has the tensor.
    containers, attributes = re.findall(r"(\w+)\[", path), re.findall(r"\w+", INDEX.sub("", path))
    names = [*containers, *variables, *reversed(attributes)]
    keys = re.findall(r"\['([^']+)'\]", path)
    found: list[SourceLine] = []
    for name in names:
        store = re.compile(rf"\b{_MANGLED.sub('', name)}{_STORES}")
        if found := [line for line, text in texts.items() if store.search(text)]:
            break

    def nearest(source: Source) -> SourceLine | None:
        made = caller_of(source) or SourceLine(source.filename or "", source.lineno or 0)
        return min(
            found,
            key=lambda line: (
                is_installed(line.filename),
                not any(key in texts[line] for key in keys),
                line.filename != made.filename,
                line.lineno < made.lineno,
                abs(line.lineno - made.lineno),
                line,
            ),
            default=None,
        )

    return nearest
