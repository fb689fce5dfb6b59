"""The figures of one step, and what a series of steps shows: the steady step and the leak."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchmem import notes
from pytest_torchmem.analysis.advice.kept_events import RecordedStep
from pytest_torchmem.analysis.attribution import Attribution
from pytest_torchmem.events import ProcessGrowth
from pytest_torchmem.figures import FLOP_PARTS
from pytest_torchmem.measurement import TimelinePoint
from pytest_torchmem.notes import Note
from pytest_torchmem.text.units import BYTES, FLOPS, Unit


class DeviceStep(NamedTuple):
    """The figures of one device, by name. One that is in neither mapping becomes ``None``."""

    attributed: dict[str, Attribution]
    """Those that are known by layer and line."""
    totals: dict[str, int | None]
    timeline: tuple[TimelinePoint, ...]
    untracked: int
    """The bytes that operators read of tensors which count toward no figure."""


@dataclass(frozen=True)
class Step:
    """What the analysis found in one step, before the layers are named."""

    devices: Mapping[str, DeviceStep]
    calls: Mapping[int, int]
    """By layer, in the order of their first calls."""
    process_growth: ProcessGrowth | None
    recorded: Mapping[str, RecordedStep] = field(default_factory=dict)
    """By device, the events of the step that has its peak."""

    @property
    def main_device(self) -> str:
        """The fullest accelerator, if there is one."""
        peaks = {name: device.attributed["peak"].total for name, device in self.devices.items()}
        return max(peaks, key=lambda name: (name != "cpu" and peaks[name] > 0, peaks[name]))

    @property
    def peak(self) -> int:
        return self.devices[self.main_device].attributed["peak"].total

    @property
    def retained(self) -> int:
        return self.devices[self.main_device].attributed["retained"].total


class StepSeries:
    """Combines the steps of ``measure_steps``."""

    def __init__(self) -> None:
        self._first: Step | None = None
        self._later: Step | None = None
        self._peaks: list[int] = []
        self._flops: list[int] = []
        self._growths: dict[str, list[Attribution]] = defaultdict(list)

    def add(self, step: Step, growth: Mapping[str, Attribution]) -> None:
        self._peaks.append(step.peak)
        self._flops.append(_amount(step.devices[step.main_device], "flops"))
        if self._first is None:
            self._first = step
        else:
            self._later = step if self._later is None else _highest(self._later, step)
        for name in step.devices:
            self._growths[name].append(growth[name])

    def steady_step(self) -> tuple[Step, list[Note]]:
        """Each figure at its highest in any steady step, and notes if the steps differ."""
        assert self._first is not None
        steady = self._first if self._later is None else _highest(self._later, self._first)
        growths = [growth.total for growth in self._growths[steady.main_device]]
        # If the first kept more than any later one, it was still filling some cache.
        if self._later and growths[0] > 0 and self._first.retained > self._later.retained:
            steady = self._later
        for name, device in steady.devices.items():
            device.attributed["leak"] = _leak_of(self._growths[name])
        return steady, _unevenness(self._peaks, self._flops, growths)


def _amount(device: DeviceStep, figure: str) -> int:
    return device.attributed[figure].total if figure in device.attributed else -1


def _highest(one: Step, other: Step) -> Step:
    """Work that only some steps do, such as an optimizer's, may raise any of the figures."""
    devices = {**one.devices, **other.devices}
    recorded = {**one.recorded, **other.recorded}
    for name in one.devices.keys() & other.devices.keys():
        is_first = _amount(one.devices[name], "peak") >= _amount(other.devices[name], "peak")
        if is_first and name in one.recorded:
            recorded[name] = one.recorded[name]
        devices[name] = _highest_on_device(one.devices[name], other.devices[name])
    calls = Counter(one.calls) | Counter(other.calls)
    growth = one.process_growth
    if growth and other.process_growth:
        gpu = _larger(growth.gpu_process, other.process_growth.gpu_process)
        growth = ProcessGrowth(max(growth.rss, other.process_growth.rss), gpu)
    return Step(devices, calls, growth, recorded)


def _highest_on_device(*steps: DeviceStep) -> DeviceStep:
    def most(figure: str) -> DeviceStep:
        return max(steps, key=lambda step: _amount(step, figure))

    # The parts of flops come from one step, so that they add up.
    attributed = {
        figure: most("flops" if figure in FLOP_PARTS else figure).attributed[figure]
        for step in steps
        for figure in step.attributed
    }
    totals = {name: _larger(*(step.totals[name] for step in steps)) for name in steps[0].totals}
    true_peak = max(_amount(step, "peak") + (step.totals["workspace"] or 0) for step in steps)
    totals["workspace"] = true_peak - attributed["peak"].total
    untracked = max(step.untracked for step in steps)
    return DeviceStep(attributed, totals, most("peak").timeline, untracked)


def _larger(*values: int | None) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _leak_of(growths: Sequence[Attribution]) -> Attribution:
    """The mean growth per step, so that a leak on every other step shows too.

    The first step is left out if that gives less: then it was still filling some cache.
    """
    windows = [growths, growths[1:]] if len(growths) > 1 else [growths]
    window = min(windows, key=lambda steps: sum(step.total for step in steps) / len(steps))
    together, leak = Attribution.sum(window), Attribution()
    if together.total > 0:
        # Rounding the running sum keeps the parts adding up to the mean.
        running = 0
        for cause, amount in together.amounts.items():
            part = (running + amount) // len(window) - running // len(window)
            running += amount
            if part:
                leak.add(cause, part, max(1, together.counts[cause] // len(window)))
    return leak


def _unevenness(peaks: Sequence[int], flops: Sequence[int], growths: Sequence[int]) -> list[Note]:
    found = []
    if len(set(growths)) > 1 and max(growths) > 0:
        found.append(notes.UNEVEN_GROWTH.format(sizes=_extremes(BYTES, growths)))
    # Allow twice the leak: a history that grows by being copied exists twice for a moment.
    if max(peaks) - min(peaks) > 2 * max(0, sum(growths[1:])):
        found.append(notes.UNEVEN_PEAKS.format(what="peaks", sizes=_extremes(BYTES, peaks)))
    elif len(set(flops)) > 1:
        found.append(notes.UNEVEN_PEAKS.format(what="FLOPs", sizes=_extremes(FLOPS, flops)))
    return found


def _extremes(unit: Unit, sizes: Sequence[int]) -> str:
    return " to ".join(unit.format_pair(min(sizes), max(sizes)))
