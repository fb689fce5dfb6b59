"""Replays a step with some lifetimes changed, to find its new peak."""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_torchmem.analysis.advice.lifetimes import StepLifetimes, TensorSpan


class Interval(NamedTuple):
    """So many bytes are alive between two times."""

    birth: float
    death: float
    size: int


class Rewrite:
    """How following some advice would change the step."""

    def __init__(self) -> None:
        self.deaths: dict[TensorSpan, float] = {}
        self.added: list[Interval] = []

    def death_of(self, tensor: TensorSpan) -> float:
        return self.deaths.get(tensor, tensor.death)

    def free_by(self, tensor: TensorSpan, time: float) -> None:
        self.deaths[tensor] = min(self.death_of(tensor), time)

    def keep_until(self, tensor: TensorSpan, time: float) -> None:
        self.deaths[tensor] = max(self.death_of(tensor), time)

    def remove(self, tensor: TensorSpan) -> None:
        self.deaths[tensor] = tensor.birth


class Replay:
    """Knows the recorded peak, and finds that of a changed step."""

    def __init__(self, step: StepLifetimes) -> None:
        self._tensors = [*step.older, *step.tensors]
        self.peak, self.peak_time = fullest(self._intervals(Rewrite()))

    def saving(self, rewrite: Rewrite) -> int:
        return self.peak - fullest(self._intervals(rewrite))[0] if rewrite.deaths else 0

    def is_at_peak(self, tensor: TensorSpan) -> bool:
        return tensor.birth <= self.peak_time < tensor.death

    def _intervals(self, rewrite: Rewrite) -> list[Interval]:
        kept = [Interval(one.birth, rewrite.death_of(one), one.size) for one in self._tensors]
        return kept + rewrite.added


def fullest(intervals: Iterable[Interval]) -> tuple[int, float]:
    """The most bytes that are alive at once, and when. At one time, frees go first."""
    changes = []
    for birth, death, size in intervals:
        if birth < death:
            changes += [(birth, size), (death, -size)]
    alive, most, when = 0, 0, 0.0
    for time, change in sorted(changes):
        alive += change
        if alive > most:
            most, when = alive, time
    return most, when
