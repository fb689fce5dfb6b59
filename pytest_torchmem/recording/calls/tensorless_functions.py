"""Learns which of a project's functions never touch a tensor, so that their lines are not traced.

Tracing a line costs a hundred times what running a simple one does, and most lines of a suite touch
no tensor. If such a function makes one after all, the figures stay right and its caller's line is
named.
"""

from collections import Counter
from collections.abc import Iterable
from types import CodeType

from pytest_torchmem.events import SourceLine

_CALLS_TO_BE_SURE = 20


class TensorlessFunctions:
    """The functions that have been called many times, and have never allocated or computed."""

    def __init__(self) -> None:
        self._calls: Counter[CodeType] = Counter()
        self._called: set[CodeType] = set()
        self._tensor_lines: set[SourceLine] = set()
        self._tensorless: set[tuple[str, CodeType]] = set()

    def __contains__(self, code: CodeType) -> bool:
        # Code objects of different files can be equal.
        return (code.co_filename, code) in self._tensorless

    def count(self, code: CodeType) -> None:
        """Only for calls that have a caller's line to fall back on."""
        self._calls[code] += 1
        self._called.add(code)

    def learn(self, tensor_lines: Iterable[SourceLine]) -> None:
        """After a block, given the lines at which it allocated or computed."""
        self._tensor_lines.update(tensor_lines)
        for code in self._called:
            lines = (SourceLine(code.co_filename, lineno or 0) for _, _, lineno in code.co_lines())
            if self._calls[code] >= _CALLS_TO_BE_SURE and self._tensor_lines.isdisjoint(lines):
                self._tensorless.add((code.co_filename, code))
        self._called.clear()
