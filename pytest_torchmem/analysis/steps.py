"""The figures of one step, and what a series of steps shows: the steady step and the leak."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchmem import notes
from pytest_torchmem.analysis.attribution import Attribution
from pytest_torchmem.events import ProcessGrowth
from pytest_torchmem.measurement import TimelinePoint
from pytest_torchmem.notes import Note
from pytest_torchmem.text.units import BYTES


class DeviceStep(NamedTuple):
    """The figures of one device, by name. One that is in neither mapping becomes ``None``."""

    attributed: dict[str, Attribution]
    """Those that are known by layer and line."""
    totals: dict[str, int | None]
    timeline: tuple[TimelinePoint, ...]


@dataclass(frozen=True)
class Step:
    """What the analysis found in one step, before the layers are named."""

    devices: Mapping[str, DeviceStep]
    calls: Mapping[int, int]
    """By layer, in the order of their first calls."""
    process_growth: ProcessGrowth | None

    @property
    def main_device(self) -> str:
        """The fullest accelerator, if there is one."""
        peaks = {name: device.attributed["peak"].total for name, device in self.devices.items()}
        return max(peaks, key=lambda name: (name != "cpu" and peaks[name] > 0, peaks[name]))

    @property
    def peak(self) -> int:
        return self.devices[self.main_device].attributed["peak"].total


class StepSeries:
    """Combines the steps of ``measure_steps``."""

    def __init__(self) -> None:
        self._lowest: Step | None = None
        self._peaks: list[int] = []
        self._reserved: dict[str, int] = {}
        self._growths: dict[str, list[Attribution]] = defaultdict(list)

    def add(self, step: Step, growth: Mapping[str, Attribution]) -> None:
        self._peaks.append(step.peak)
        # Noise, such as a collective that holds on to a buffer, only ever adds.
        if self._lowest is None or step.peak < self._lowest.peak:
            self._lowest = step
        for name, device in step.devices.items():
            self._growths[name].append(growth[name])
            if (reserved := device.totals["reserved"]) is not None:
                self._reserved[name] = max(self._reserved.get(name, 0), reserved)

    def steady_step(self) -> tuple[Step, list[Note]]:
        """The step with the lowest peak, and notes if the steps differ."""
        assert self._lowest is not None
        for name, device in self._lowest.devices.items():
            device.attributed["leak"] = _leak_of(self._growths[name])
            # The allocator's cache does not shrink, whichever step had the lowest peak.
            device.totals["reserved"] = self._reserved.get(name)
        growths = [growth.total for growth in self._growths[self._lowest.main_device]]
        return self._lowest, _unevenness(self._peaks, growths)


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


def _unevenness(peaks: Sequence[int], growths: Sequence[int]) -> list[Note]:
    found = []
    if len(set(growths)) > 1 and max(growths) > 0:
        found.append(notes.UNEVEN_GROWTH.format(sizes=_extremes(growths)))
    # Allow twice the leak: a history that grows by being copied exists twice for a moment.
    if max(peaks) - min(peaks) > 2 * max(0, sum(growths)):
        found.append(notes.UNEVEN_PEAKS.format(sizes=_extremes(peaks)))
    return found


def _extremes(sizes: Sequence[int]) -> str:
    return " to ".join(BYTES.format_pair(min(sizes), max(sizes)))
