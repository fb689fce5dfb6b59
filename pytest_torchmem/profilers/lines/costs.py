"""Charges each traced line with what happens until the next."""

import linecache
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.events import Event, LineSample

# Python's own bookkeeping moves the process by a few pages at any time.
_RSS_NOISE = 2**18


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
        self._samples: list[tuple[LineSample, int]] = []

    def _on_event(self, event: Event) -> None:
        if type(event) is LineSample:
            self._samples.append((event, self._analysis.net_allocated))

    @property
    def gpu_field(self) -> str | None:
        """The best GPU reading that every sample has; a mixture would show false changes."""
        for name in ("gpu_process", "gpu_total"):
            if all(getattr(sample, name) is not None for sample, _ in self._samples):
                return name
        return None

    def sequential(self) -> list[LineChange]:
        field = self.gpu_field
        # A caller's line gets a second row only if its rest did something.
        samples = [
            before
            for before, after in pairwise(self._samples)
            if not before[0].resumed or _matters(_between(before, after, field))
        ]
        return [
            LineChange(**vars(_between(before, after, field)), **before[0].line._asdict())
            for before, after in pairwise(samples + self._samples[-1:])
            if before[0].line is not None
        ]


def _between(
    before: tuple[LineSample, int], after: tuple[LineSample, int], field: str | None
) -> MemoryChange:
    gpu = getattr(after[0], field) - getattr(before[0], field) if field else None
    return MemoryChange(after[0].rss - before[0].rss, gpu, after[1] - before[1])


def _matters(change: MemoryChange) -> bool:
    return bool(change.tensors or change.gpu) or abs(change.rss) >= _RSS_NOISE


def add_up(
    changes: Sequence[MemoryChange], *, has_gpu: bool, growth_only: bool = False
) -> MemoryChange:
    def total(amounts: Iterable[int]) -> int:
        return sum(amount for amount in amounts if amount > 0 or not growth_only)

    return MemoryChange(
        total(change.rss for change in changes),
        total(change.gpu or 0 for change in changes) if has_gpu else None,
        total(change.tensors for change in changes),
    )


def by_line(rows: Iterable[LineChange], *, has_gpu: bool) -> list[LineChange]:
    """One row for each line, largest first."""
    runs: dict[tuple[str, int], list[LineChange]] = defaultdict(list)
    for row in rows:
        runs[row.filename, row.lineno].append(row)
    merged = [
        LineChange(**vars(add_up(changes, has_gpu=has_gpu)), filename=filename, lineno=lineno)
        for (filename, lineno), changes in runs.items()
    ]
    return sorted(merged, key=lambda row: -row.size)
