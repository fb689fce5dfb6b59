"""Decides how often a step is called at one size, and which call is measured."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.scaling.lifetimes import Lifetime, LifetimeLog
from pytest_torchmem.analysis.scaling.samples import SizeSample, outline, sample_of
from pytest_torchmem.analysis.steps import Step
from pytest_torchmem.measurement import Measurement

_MOST_CALLS = 8
"""Enough to average out chance."""
_LONGEST_WARMUP = 2


class _SizedCall(NamedTuple):
    step: Step
    lifetimes: dict[str, dict[str, list[Lifetime]]]
    outline: object


class CallsAtOneSize:
    """A step is steady once calls in a row agree. The first may differ, as it makes state."""

    def __init__(
        self, analysis: Analysis, earlier: Sequence[SizeSample], *, timeline: bool
    ) -> None:
        self._analysis, self.log = analysis, LifetimeLog(analysis, timeline=timeline)
        self._calls: list[_SizedCall] = []
        self._sized_by_values: str | None = None
        figures = (one for size in earlier for d in size.figures.values() for one in d.values())
        # Two calls of a random step may agree by chance, most of all at the smallest size.
        self._needed = 2 if earlier else 3
        if any(one.other_calls for one in figures):
            self._needed = _MOST_CALLS

    def add(self) -> None:
        """Takes the call that has just ended."""
        step = self._analysis.step_figures()
        self._sized_by_values = self.log.operators.sized_by_values
        found = self.log.take(step)
        outlines = {(d, f): outline(one) for d in found for f, one in found[d].items() if one}
        self._calls.append(_SizedCall(step, found, outlines))

    @property
    def is_enough(self) -> bool:
        count = len(self._calls)
        is_early = self._needed <= count <= self._needed + 1
        return count == _MOST_CALLS or (is_early and self._last_agree(self._needed))

    def _last_agree(self, count: int) -> bool:
        return all(one.outline == self._calls[-1].outline for one in self._calls[-count:])

    @property
    def _after_warmup(self) -> list[_SizedCall]:
        calls = self._calls
        return calls[_LONGEST_WARMUP:] if len(calls) == _MOST_CALLS else calls[-1:]

    @property
    def _measured(self) -> _SizedCall:
        return max(reversed(self._after_warmup), key=lambda call: call.step.peak)

    @property
    def step(self) -> Step:
        """The one to measure: of calls that differ, that with the highest peak."""
        return self._measured.step

    def sample(self, n: int, measurement: Measurement) -> SizeSample:
        builder = self._analysis.builder(self.step)
        figures = {
            device: {
                figure: sample_of(
                    n,
                    getattr(measurement.devices[device], figure) or 0,
                    measured,
                    [call.lifetimes.get(device, {}).get(figure, []) for call in self._after_warmup],
                    builder,
                )
                for figure, measured in by_figure.items()
            }
            for device, by_figure in self._measured.lifetimes.items()
        }
        return SizeSample(n, measurement, figures, self._sized_by_values)
