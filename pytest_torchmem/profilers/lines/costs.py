"""Charges each traced line with what happens until the next."""

import linecache
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.events import Event, LineSample, SourceLine

# Python's own bookkeeping moves the process by a few pages at any time.
_RSS_NOISE = 2**18
_Sample = tuple[LineSample, int]


@dataclass(frozen=True)
class MemoryChange:
    """Bytes gained. ``gpu`` is ``None`` without a driver."""

    rss: int
    gpu: int | None
    tensors: int

    @property
    def size(self) -> int:
        return max(self.rss, self.gpu or 0, self.tensors)


@dataclass(frozen=True)
class LineChange(MemoryChange):
    """The bytes that one source line gained."""

    filename: str
    lineno: int

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()


class LineCosts:
    """Listens to an analysis, and keeps each `LineSample` with the bytes in tensors then."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, analysis.listener = analysis, self._on_event
        self._samples: list[_Sample] = []

    def _on_event(self, event: Event) -> None:
        if type(event) is LineSample:
            memories = self._analysis.memories.values()
            self._samples.append((event, sum(memory.net_allocated for memory in memories)))

    @cached_property
    def gpu_field(self) -> str | None:
        """The best GPU reading that every sample has; a mixture would show false changes."""
        for name in ("gpu_process", "gpu_total"):
            if all(getattr(sample, name) is not None for sample, _ in self._samples):
                return name
        return None

    def sequential(self) -> tuple[LineChange, ...]:
        # A caller's line gets a second row only if memory changed after the call returned.
        samples = [
            before
            for before, after in pairwise(self._samples)
            if not before[0].resumed or _matters(self._between(before, after))
        ]
        return tuple(
            LineChange(**vars(self._between(before, after)), **before[0].line._asdict())
            for before, after in pairwise(samples + self._samples[-1:])
            if before[0].line is not None
        )

    def by_line(self, rows: Iterable[LineChange]) -> tuple[LineChange, ...]:
        """One row for each line, largest first."""
        runs: dict[SourceLine, list[LineChange]] = defaultdict(list)
        for row in rows:
            runs[SourceLine(row.filename, row.lineno)].append(row)
        merged = [LineChange(**vars(self.add_up(runs[line])), **line._asdict()) for line in runs]
        return tuple(sorted(merged, key=lambda row: -row.size))

    def add_up(self, changes: Sequence[MemoryChange], *, growth_only: bool = False) -> MemoryChange:
        def total(field: str) -> int:
            amounts = (getattr(change, field) for change in changes)
            return sum(amount for amount in amounts if amount > 0 or not growth_only)

        gpu = total("gpu") if self.gpu_field else None
        return MemoryChange(total("rss"), gpu, total("tensors"))

    def _between(self, before: _Sample, after: _Sample) -> MemoryChange:
        field = self.gpu_field
        gpu = getattr(after[0], field) - getattr(before[0], field) if field else None
        return MemoryChange(after[0].rss - before[0].rss, gpu, after[1] - before[1])


def _matters(change: MemoryChange) -> bool:
    return bool(change.tensors or change.gpu) or abs(change.rss) >= _RSS_NOISE
