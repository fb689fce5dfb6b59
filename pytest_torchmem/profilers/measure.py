"""``measure`` and ``measure_steps``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.flops.registry import USER_RULES, needs_shapes
from pytest_torchmem.analysis.steps import StepSeries
from pytest_torchmem.deferred import single_use
from pytest_torchmem.measurement import HolderRequest, Measurement, MeasureOptions
from pytest_torchmem.multiprocess.child_results import parents_options, send_to_parent
from pytest_torchmem.profilers.holders.search import with_holders
from pytest_torchmem.profilers.simulate import raise_if_out_of_memory, with_headroom
from pytest_torchmem.recording.profiler.recorder import ProfilerRecorder
from pytest_torchmem.recording.recorder import Recorder
from pytest_torchmem.recording.tracking.containers import leaves
from pytest_torchmem.recording.tracking.optimizers import has_step
from pytest_torchmem.simulation.recorder import SimulationRecorder
from pytest_torchmem.simulation.simulator import Simulator


def measure(
    *tracked: object, name: str | None = None, flops: bool = True
) -> AbstractContextManager[Measurement]:
    """Measure the ``with`` block. The result can be read once the block has ended.

    ``tracked`` takes modules, optimizers, tensors and containers of them. Modules that the block
    calls and optimizers that it steps are found without being named.
    """
    return measure_with(MeasureOptions(), tracked, name, flops)


def measure_steps(
    step: Callable[[], object],
    *tracked: object,
    name: str | None = None,
    warmup: int = 1,
    steps: int = 3,
    flops: bool = True,
) -> Measurement:
    """Call ``step()`` ``warmup + steps`` times, and measure one steady step and the leak."""
    __tracebackhide__ = True
    to_track = list(tracked)
    del tracked
    return measure_steps_with(MeasureOptions(), step, to_track, name, warmup, steps, flops)


def measure_with(
    options: MeasureOptions,
    tracked: Sequence[object],
    name: str | None,
    flops: bool,
    holders: HolderRequest | None = None,
) -> AbstractContextManager[Measurement]:
    """`measure`, with the plugin's options."""
    return _block(options, checked_name(name), find_tracked(tracked), flops, holders)


def measure_steps_with(
    options: MeasureOptions,
    step: Callable[[], object],
    tracked: list[object],
    name: str | None,
    warmup: int,
    steps: int,
    flops: bool,
    holders: HolderRequest | None = None,
) -> Measurement:
    """`measure_steps`, with the plugin's options. It empties ``tracked``, to keep nothing alive."""
    __tracebackhide__ = True
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            "the first argument of measure_steps must be a function that runs one step, "
            f"not this {type(step).__name__}."
        )
    for label, count, least in (("warmup", warmup, 0), ("steps", steps, 1)):
        if type(count) is not int or count < least:
            raise ValueError(f"{label} must be a whole number, {least} or more, not {count!r}.")
    name, series = checked_name(name), StepSeries()
    analysis, recorder = set_up(options, find_tracked(tracked), flops)
    tracked.clear()
    graphs = recorder.watch_graphs()
    # The warm-up is recorded too: only then is it seen when a later step frees what it made.
    with recorder:
        for index in range(warmup + steps):
            recorder.begin_step()
            step()
            recorder.end_step()
            graphs.end_step()
            current = analysis.step_figures()
            # Cyclic garbage is retained, but is no leak: the collector would free it.
            if any(memory.may_hold_garbage for memory in analysis.memories.values()):
                recorder.collect_garbage()
            if index >= warmup:
                series.add(current, analysis.tensor_growth())
            analysis.begin_step()
            if index == warmup - 1:
                recorder.end_warmup()
                analysis.end_warmup()
    steady, unevenness = series.steady_step()
    analysis.feed([*unevenness, *graphs.notes(analysis.position.line_of_node)])
    measurement = with_headroom(analysis.measurement(name, steady))
    measurement = with_holders(
        measurement, holders, analysis, steady, recorder.lines_run, step=step
    )
    raise_if_out_of_memory(measurement)
    send_to_parent(measurement)
    return measurement


@single_use
def _block(
    options: MeasureOptions,
    name: str,
    tracked: list[object],
    flops: bool,
    holders: HolderRequest | None,
) -> Iterator[Measurement]:
    __tracebackhide__ = True
    # Not before the block is entered: in `with simulate(), block:` the simulation starts first.
    analysis, recorder = set_up(options, tracked, flops)
    del tracked

    def build() -> Measurement:
        step = analysis.step_figures()
        measurement = with_headroom(analysis.measurement(name, step))
        return with_holders(measurement, holders, analysis, step, recorder.lines_run)

    with recorder.with_result(Measurement, build) as result:
        yield result
    raise_if_out_of_memory(result)
    send_to_parent(result)


def set_up(
    options: MeasureOptions, tracked: list[object], flops: bool
) -> tuple[Analysis, Recorder]:
    timeline, precise_rss, _ = parents_options() or options
    analysis, rules = Analysis(flops=flops, timeline=timeline), USER_RULES if flops else ()
    if simulator := Simulator.running:
        return analysis, SimulationRecorder(simulator, tracked, analysis.feed, rules)
    shapes = needs_shapes if flops else None
    recorder = ProfilerRecorder(
        tracked, analysis.feed, shapes, rules, precise_rss=precise_rss, gates=True
    )
    return analysis, recorder


def checked_name(name: object) -> str:
    if name is None:
        return "step"
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"a measurement's name must be a string that is not empty, not {name!r}.")
    return name


def find_tracked(arguments: Sequence[object]) -> list[object]:
    found = []
    for argument in arguments:
        # Such as model.parameters().
        values = list(leaves(list(argument) if isinstance(argument, Iterator) else argument))
        usable = [v for v in values if isinstance(v, torch.Tensor | nn.Module) or has_step(v)]
        # A batch may hold labels beside its tensors, but an argument with nothing is a mistake.
        if not usable and any(value is not None for value in values):
            hint = f" To name the measurement, write name={argument!r}."
            raise TypeError(
                f"cannot track this {type(argument).__name__}: pass modules, optimizers, tensors "
                f"or containers of them.{hint if isinstance(argument, str) else ''}"
            )
        found += usable
    return found
