"""Analyses a program step by step, and keeps each device's fullest step."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.origins import CallPath, Origin
from pytest_torchmem.analysis.steps import Step
from pytest_torchmem.events import AllocatorState, Event, StepEnd, UnseenAllocate
from pytest_torchmem.figures import FLOP_PARTS
from pytest_torchmem.measurement import Measurement, Source
from pytest_torchmem.programs.inside.recorder import SETUP

# The first step also has the setup's share of these, such as DDP's broadcast of the weights.
_OF_LAST_STEP = ("flops", *FLOP_PARTS, "communication")
# For advice. A large model's step, with all its accumulated passes, is longer than any test's.
_MOST_EVENTS = 2_000_000


class _NamedStep(NamedTuple):
    name: str
    figures: Step


class StepAnalysis:
    """Its memory does not grow with the number of steps."""

    def __init__(self, usable: int) -> None:
        self._usable = usable
        self._analysis = Analysis(flops=True, timeline=True, counts_all=True, keeps=_MOST_EVENTS)
        self._analysis.listener = self._after
        self.feed = self._analysis.feed
        self._fullest: dict[str, tuple[int, _NamedStep]] = {}
        self._last: Step | None = None
        self._previous: Event | None = None
        self._just_ran_out: dict[str, Origin] = {}
        self._ran_out: dict[str, tuple[Origin, _NamedStep]] = {}
        self._left_by_steps: list[dict[str, int]] = []

    def end(self, name: str, devices: Iterable[str]) -> None:
        """Ends the part after the last step. Some ``devices`` may only have refused a request."""
        unknown = set(devices) - self._analysis.memories.keys()
        self.feed([AllocatorState(device, 0, 0) for device in unknown])
        self._end_step(name)

    def measurement(self, device: str) -> tuple[str, Measurement]:
        """Of the step with the highest peak, and its name."""
        name, step = self._fullest[device][1]
        measured = self._analysis.measurement("step", step).devices[device]
        if (
            self._last is not None
            and self._last.devices is not step.devices
            and device in self._last.devices
        ):
            last = self._analysis.measurement("step", self._last).devices[device]
            measured = replace(measured, **{f: getattr(last, f) for f in _OF_LAST_STEP})
        return name, measured

    def host_weights(self, device: str) -> int:
        """The weights on the CPU, in the device's fullest step."""
        return self._fullest[device][1].figures.devices["cpu"].attributed["weights"].total

    def ran_out(self, device: str, request: int) -> tuple[str, Source] | None:
        """The name of the step in which the device first ran out, and where in it."""
        if device not in self._ran_out:
            return None
        origin, (name, step) = self._ran_out[device]
        return name, self._analysis.builder(step).source_of(origin, request)

    def growth_per_step(self, device: str) -> int:
        """What each of the last two steps has added to what is alive, if both did."""
        if len(left := [one.get(device, 0) for one in self._left_by_steps]) < 3:
            return 0
        return max(0, min(left[2] - left[1], left[1] - left[0]))

    def _after(self, event: Event) -> None:
        previous, self._previous = self._previous, event
        if type(event) is StepEnd:
            step = self._end_step(event.name)
            if event.name != SETUP:
                left = {name: one.net_allocated for name, one in self._analysis.memories.items()}
                self._left_by_steps = [*self._left_by_steps[-2:], left]
                self._last = replace(step, recorded={})
        elif type(event) is AllocatorState and event.reserved > self._usable:
            origin = self._analysis.position.origin()
            if type(previous) is UnseenAllocate:
                origin = Origin(CallPath(), previous.line, previous.operator)
            self._just_ran_out.setdefault(event.device, origin)

    def _end_step(self, name: str) -> Step:
        step = _NamedStep(name, self._analysis.step_figures())
        for device, figures in step.figures.devices.items():
            size = figures.attributed["peak"].total + (figures.totals["workspace"] or 0)
            most, fullest = self._fullest.get(device, (0, None))
            # Of equal ones the later, since all its state is known, unless it is a mere leftover.
            is_busy = bool(step.figures.calls) or fullest is None
            if size > most or (size == most and is_busy):
                self._fullest[device] = size, step
        for device, origin in self._just_ran_out.items():
            without_events = _NamedStep(name, replace(step.figures, recorded={}))
            self._ran_out.setdefault(device, (origin, without_events))
        self._analysis.begin_step()
        return step.figures
