"""Keeps each allocation's lifetime in each figure, so that a step can be replayed at another n."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.attribution import Cause
from pytest_torchmem.analysis.memory.device_memory import DeviceMemory
from pytest_torchmem.analysis.memory.live_set import Allocation, LiveSet
from pytest_torchmem.analysis.scaling.operators import OperatorWatch, Padding
from pytest_torchmem.analysis.steps import Step
from pytest_torchmem.events import Allocate
from pytest_torchmem.figures import FLOP_PARTS


class Lifetime(NamedTuple):
    """An amount that counts toward a figure from one moment up to, but not at, another."""

    start: int
    end: int
    amount: int
    cause: Cause
    is_new: bool = True
    operators: int = 1
    """How many have added to an amount of FLOPs."""
    padding: Padding | None = None


@dataclass(slots=True)
class _Stay:
    """The marks during which an allocation was in a set."""

    allocation: Allocation
    start: int
    end: int | None = None


class _LiveSetLog:
    """Listens to a `LiveSet` of any class, and keeps all its marked moments."""

    def __init__(self, live_set: LiveSet, *, is_marked: bool) -> None:
        self._alive = {one: _Stay(one, 0) for one in live_set.members()}
        self._stays = list(self._alive.values())
        self._first_mark, self._marks = 0, int(is_marked)
        listeners: dict[str, Callable[..., None]] = {
            "add": lambda allocation: self._begin(allocation, self._marks),
            "backdate": lambda allocation: self._begin(allocation, 0),
            "remove": lambda allocation: self._end(allocation, self._marks),
            "retract": lambda allocation: self._end(allocation, 0),
            "mark": self._mark,
            "forget_candidates": self._forget_marks,
        }
        for name, listener in listeners.items():
            setattr(live_set, name, partial(_call_both, getattr(live_set, name), listener))

    def _begin(self, allocation: Allocation, mark: int) -> None:
        self._alive[allocation] = stay = _Stay(allocation, mark)
        self._stays.append(stay)

    def _end(self, allocation: Allocation, mark: int) -> None:
        if stay := self._alive.pop(allocation, None):
            stay.end = mark

    def _mark(self) -> None:
        self._marks += 1

    def _forget_marks(self) -> None:
        self._first_mark = self._marks

    def spans(self) -> list[tuple[int, int, Allocation]]:
        """Its moments are only the marks that may be the fullest: the last before each free.

        So it does not matter in which order a kernel allocates its results.
        """
        spans = [
            (max(stay.start, self._first_mark), self._marks if stay.end is None else stay.end, stay)
            for stay in self._stays
        ]
        spans = [(start, end, stay) for start, end, stay in spans if start < end]
        starts, ends = {span[0] for span in spans}, {span[1] for span in spans}
        moment_of, moments, has_grown = {}, 0, False
        for mark in sorted(starts | ends):
            if mark in ends and has_grown:
                moments, has_grown = moments + 1, False
            moment_of[mark] = moments
            has_grown |= mark in starts
        return [(moment_of[start], moment_of[end], stay.allocation) for start, end, stay in spans]


def _call_both(first: Callable[..., None], second: Callable[..., None], *arguments: object) -> None:
    first(*arguments)
    second(*arguments)


class _LoggedMemory(DeviceMemory):
    """Also keeps the lifetimes of the current step."""

    def begin_step(self) -> None:
        super().begin_step()
        marked = {role.value: live_set for role, live_set in self._state.items()}
        marked["peak"] = self._toward_peak
        self._logs = {name: _LiveSetLog(one, is_marked=True) for name, one in marked.items()}
        self._logs["activations"] = _LiveSetLog(self._new_non_state, is_marked=False)
        self._tracked_at_start = self._toward_peak.size

    @property
    def tracks_more(self) -> bool:
        """Whether more is tracked than when the step began."""
        return sum(one.size for one in self._live.values() if one.holders) > self._tracked_at_start

    def allocation_at(self, address: int) -> Allocation:
        return self._live[address]

    def lifetimes(self, paddings: Mapping[Allocation, Padding]) -> dict[str, list[Lifetime]]:
        def lifetime(start: int, end: int, one: Allocation) -> Lifetime:
            cause = Cause(one.origin, one.owners)
            return Lifetime(start, end, one.size, cause, one.is_new, padding=paddings.get(one))

        spans = {figure: log.spans() for figure, log in self._logs.items()}
        spans["retained"] = [(0, 1, one) for one in self._new_non_state.members()]
        return {figure: [lifetime(*span) for span in found] for figure, found in spans.items()}


class LifetimeLog:
    """Makes an analysis that has had no event yet keep lifetimes."""

    def __init__(self, analysis: Analysis, *, timeline: bool) -> None:
        phase = (lambda: analysis.flops.phase) if timeline else None
        new_memory = partial(_LoggedMemory, phase)
        self._memories = defaultdict(new_memory, cpu=new_memory())
        analysis.memories = cast("dict[str, DeviceMemory]", self._memories)
        analysis.listener = self.operators = OperatorWatch(self._allocation_of)

    def _allocation_of(self, event: Allocate) -> Allocation:
        return self._memories[event.device].allocation_at(event.address)

    @property
    def garbage_would_count(self) -> bool:
        """Collecting is slow, and on the CPU only garbage that is tracked is in later figures."""
        return any(
            memory.may_hold_garbage and (name != "cpu" or memory.tracks_more)
            for name, memory in self._memories.items()
        )

    def take(self, step: Step) -> dict[str, dict[str, list[Lifetime]]]:
        """By device and figure, for the step that has just ended. Empty amounts are left out."""
        found = {}
        for name, device in step.devices.items():
            figures = self._memories[name].lifetimes(self.operators.paddings)
            for figure in ("flops", *FLOP_PARTS):
                work = device.attributed[figure]
                figures[figure] = [
                    Lifetime(0, 1, amount, cause, operators=work.counts[cause])
                    for cause, amount in work.amounts.items()
                ]
            sent = device.totals["communication"] or 0
            figures["communication"] = [Lifetime(0, 1, sent, Cause(None))]
            found[name] = {f: [one for one in all_ if one.amount] for f, all_ in figures.items()}
        self.operators.begin_step()
        return found
