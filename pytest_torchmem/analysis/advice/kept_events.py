"""Keeps a step's events, unread, in case someone asks for advice."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_torchmem.events import Enter, Event, Role, SourceLine

MOST_EVENTS = 500_000


class OlderTensor(NamedTuple):
    """One that counts toward the peak as the step begins."""

    address: int
    size: int
    role: Role | None
    line: SourceLine | None


class _Slice(NamedTuple):
    chunk: Sequence[Event]
    workspace: set[int]
    start: int
    stop: int


class RecordedStep(NamedTuple):
    """All that advice needs to know of one step. It has no events if they were over the limit."""

    slices: tuple[_Slice, ...] | None
    older: Mapping[str, Sequence[OlderTensor]]
    limit: int
    has_shapes: bool

    def events(self) -> Iterator[Event]:
        """Without the allocations that are workspace."""
        for chunk, workspace, start, stop in self.slices or ():
            yield from (chunk[index] for index in range(start, stop) if index not in workspace)


class KeptEvents:
    """Holds references to the chunks of the running step, and to none once they are too many."""

    def __init__(self, limit: int, *, has_shapes: bool) -> None:
        self._limit, self._has_shapes = limit, has_shapes
        self._rest = _Slice((), set(), 0, 0)
        self.begin_step({})

    def begin_step(self, older: Mapping[str, Sequence[OlderTensor]]) -> None:
        self._slices: list[_Slice] = []
        self._older, self._count = older, 0

    def keep_none(self) -> None:
        self._limit = 0

    def begin_chunk(self, chunk: Sequence[Event], workspace: set[int]) -> None:
        self._rest = _Slice(chunk, workspace, 0, len(chunk))

    def keep_until(self, event: Event) -> None:
        """A program's step ends in the middle of a chunk."""
        chunk, _, start, stop = self._rest
        self._keep(next(index for index in range(start, stop) if chunk[index] is event) + 1)

    def end_chunk(self) -> None:
        self._keep(self._rest.stop)
        self._rest = _Slice((), set(), 0, 0)

    def step(self) -> RecordedStep:
        slices = tuple(self._slices) if self._count <= self._limit else None
        return RecordedStep(slices, self._older, self._limit, self._has_shapes)

    def _keep(self, stop: int) -> None:
        self._count += stop - self._rest.start
        if self._count <= self._limit:
            self._slices.append(self._rest._replace(stop=stop))
        else:
            self._slices.clear()
        self._rest = self._rest._replace(start=stop)


def drop_rule_arguments(chunk: list[Event]) -> None:
    """The arguments of a function with a user's FLOP rule may be anything, such as a module."""
    for index, event in enumerate(chunk):
        if type(event) is Enter and event.call is not None:
            chunk[index] = Enter(event.scope)
