"""Tells the lines of a function that may run an operator from those that only move values.

Marking a line costs an event of the profiler. Most arguments of a call that spans several lines
need none, and nor does the call when its first line comes round again.
"""

import dis
from functools import lru_cache
from types import CodeType

from pytest_torchmem.events import SourceLine

# By name, as each Python has other opcodes. One that is not listed counts as running something.
_ONLY_MOVE = frozenset(
    dis.opmap[name]
    for name in dis.opmap
    if name.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "JUMP_FORWARD", "JUMP_BACKWARD"))
    or name.endswith("_NONE")
    or name
    in (
        *("CACHE", "NOP", "RESUME", "EXTENDED_ARG", "COPY", "SWAP", "POP_TOP", "PUSH_NULL"),
        *("LOAD_GLOBAL", "LOAD_DEREF", "IS_OP", "BUILD_TUPLE", "BUILD_LIST", "KW_NAMES"),
        *("JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST"),
    )
)


def working_lines(code: CodeType) -> dict[int | None, SourceLine]:
    """By line number."""
    # Code objects of different files can be equal.
    return _working_lines(code.co_filename, code)


@lru_cache(maxsize=2**14)
def _working_lines(filename: str, code: CodeType) -> dict[int | None, SourceLine]:
    opcodes = code.co_code
    return {
        lineno: SourceLine(filename, lineno or 0)
        for start, end, lineno in code.co_lines()
        if not _ONLY_MOVE.issuperset(opcodes[start:end:2])
    }
