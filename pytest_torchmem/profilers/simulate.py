"""``simulate``, and the check of whether a step fits on the simulated GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from pytest_torchmem import notes
from pytest_torchmem.deferred import single_use
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.figures import parts_of
from pytest_torchmem.gpus import Gpu, check_world_size, find_gpu
from pytest_torchmem.measurement import (
    Measurement,
    across_layers,
    advice_lines,
    figures_of,
    source_lines,
)
from pytest_torchmem.recording.profiler.recorder import ProfilerRecorder
from pytest_torchmem.simulation.fake.call_stack import describe_line
from pytest_torchmem.simulation.memory.simulated_gpu import OutOfMemory, SimulatedGpu
from pytest_torchmem.simulation.simulator import Simulator
from pytest_torchmem.text.tables import table
from pytest_torchmem.text.units import BYTES
from pytest_torchmem.virtual_gpu.activation import active_settings

SIMULATES = "it simulates a GPU."
"""Why ``--torchmem-all`` does not measure a test."""
_SOURCES_SHOWN, _ADVICE_SHOWN, _WIDTH = 6, 3, 94


class DoesNotFit(MeasurementError, torch.OutOfMemoryError):
    """A simulated step ran out of GPU memory. It can be caught like the error of a real GPU.

    ``needed`` is the memory with which the step would have run, and ``available`` what torch can
    have of the GPU's. Both are in bytes, and ``None`` only on an error that you make yourself.
    """

    needed: int | None = None
    available: int | None = None


def simulate(gpu: str | Gpu = "cuda", world_size: int = 1) -> AbstractContextManager[None]:
    """In the ``with`` block, new tensors hold no data and measurements predict this GPU.

    ``"cuda"`` has no limit on its size. With a ``world_size`` above 1 this process is rank 0 of a
    process group of that size, and the figures are for its GPU.
    """
    check_world_size(world_size)
    return _simulate(find_gpu(gpu), world_size)


@single_use
def _simulate(gpu: Gpu, world_size: int) -> Iterator[None]:
    __tracebackhide__ = True
    refuse_in_simulation("simulate")
    ProfilerRecorder.stop_all(
        SIMULATES,
        "simulate cannot start inside a measurement, which would see no data. Measure inside the "
        "simulate block; a marked test does that through the torchmem fixture.",
    )
    simulator = Simulator(gpu, world_size)
    with simulator.simulating():
        yield
        if not simulator.fit_was_checked:
            simulator.router.end_setup()
        if (out_of_memory := simulator.gpu.out_of_memory) and not out_of_memory.in_setup:
            raise _error(simulator.gpu, out_of_memory, None)


def refuse_in_simulation(function: str) -> None:
    if Simulator.running is not None:
        raise MeasurementError(
            f"{function} cannot run inside a simulate block; measure and measure_steps can."
        )


def with_headroom(measurement: Measurement) -> Measurement:
    """Adds ``headroom``, if this is a prediction for a GPU of limited size."""
    simulator = Simulator.running
    if simulator is None and (settings := active_settings()):
        devices = {
            name: replace(one, headroom=(settings.gpu.usable or 0) - one.reserved)
            for name, one in measurement.devices.items()
            if one.reserved is not None
        }
        devices = {**measurement.devices, **devices}
        return replace(devices[measurement.device], devices=devices)
    if simulator is None or (usable := simulator.gpu.spec.usable) is None:
        return measurement
    gpu = simulator.gpu
    on_gpu = measurement.devices[gpu.device]
    headroom = usable - (on_gpu.reserved or 0)
    found = measurement.notes
    if headroom >= 0:
        sizes = {"headroom": headroom, "reserved": usable - headroom, "usable": usable}
        texts = {name: BYTES.format(size) for name, size in sizes.items()}
        found += (notes.FITS.format(gpu=gpu.spec.name, **texts),)
    devices = {**measurement.devices, gpu.device: replace(on_gpu, headroom=headroom, notes=found)}
    return replace(measurement, headroom=headroom, notes=found, devices=devices)


def raise_if_out_of_memory(measurement: Measurement) -> None:
    __tracebackhide__ = True
    if (simulator := Simulator.running) is None:
        return
    simulator.fit_was_checked = True
    if out_of_memory := simulator.gpu.out_of_memory:
        # Whoever catches this and goes on, say with a smaller batch, starts afresh.
        out_of_memory.in_setup = len(simulator.router.queues) == 0
        raise _error(simulator.gpu, out_of_memory, measurement)


def _error(gpu: SimulatedGpu, out_of_memory: OutOfMemory, step: Measurement | None) -> DoesNotFit:
    error = DoesNotFit(_explain(gpu, out_of_memory, step))
    error.needed, error.available = out_of_memory.needed, gpu.spec.usable
    return error


def _explain(gpu: SimulatedGpu, out_of_memory: OutOfMemory, measurement: Measurement | None) -> str:
    usable, overhead = gpu.spec.usable or 0, gpu.spec.overhead
    needed, available = BYTES.format_pair(out_of_memory.needed, usable)
    requested = BYTES.format(out_of_memory.requested)
    lines = [
        f"predicted out of memory on {gpu.spec.name}: it needs {needed}, and {available} is usable "
        f"({BYTES.format(usable + overhead)} less {BYTES.format(overhead)} for CUDA itself).",
        f"\n  it ran out at {out_of_memory.operator}, asking for {requested}",
    ]
    if out_of_memory.line:
        lines.append(f"  {describe_line(out_of_memory.line)}")
    if measurement is None:
        return "\n".join([*lines, "\nWrap the step in measure to see what holds the memory."])
    held = figures_of(measurement, (*parts_of("total"), "peak", "workspace"))
    rows = [(name, BYTES.format(amount)) for name, amount in held.items() if amount]
    largest = source_lines(across_layers(measurement.sources["peak"])[:_SOURCES_SHOWN], BYTES)
    advice = advice_lines(measurement.advice[:_ADVICE_SHOWN], _WIDTH)
    for paragraph in filter(
        None, (table(rows, "<>"), ["largest tensors at the peak", *largest], advice)
    ):
        lines += ["", *(f"  {line}" for line in paragraph)]
    return "\n".join(lines)
