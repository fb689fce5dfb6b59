"""What can spoil a recording ends as a note or an error, never as a wrong figure alone."""

import os
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pytest_torchmem import MeasurementError, measure, notes
from pytest_torchmem.recording.profiler import recorder
from tests.support.sizes import F32, KiB, MiB, about


def assert_measuring_still_works():
    with measure() as step:
        torch.ones(KiB)
    assert (step.peak, step.notes) == (KiB * F32, ())


def test_a_profiler_inside_is_refused():
    with pytest.raises(MeasurementError, match="one profiler"), measure(), torch.profiler.profile():
        pass
    assert_measuring_still_works()


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
def test_a_profiler_around_is_refused_and_keeps_its_events(warmup):
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=2)
    with torch.profiler.profile(schedule=schedule) as profiler:
        with pytest.raises(MeasurementError, match="one profiler"), measure():
            pass
        profiler.step()
        torch.ones(3)
    assert "aten::ones" in [event.name for event in profiler.events()]
    assert_measuring_still_works()


def test_a_tracer_that_takes_over():
    before = sys.gettrace()
    try:
        with measure() as step:
            sys.settrace(lambda *event: None)
    finally:
        sys.settrace(before)
    assert step.notes == (notes.TRACER_REPLACED,)


def test_meta_tensors():
    with measure(nn.Linear(4, 4, device="meta")) as step:
        pass
    assert (step.weights, step.notes) == (0, (notes.META_TENSORS,))


def test_runaway_garbage_is_collected(monkeypatch):
    monkeypatch.setattr(recorder, "_GROWTH_BEFORE_GC", 64 * MiB)
    with measure() as step:
        for _ in range(400):
            cycle = [torch.ones(MiB // F32)]
            cycle.append(cycle)
    assert step.peak < 400 * MiB
    assert "cycle collector" in step.notes[0]


@pytest.mark.parametrize("flops", [True, False])
def test_vmap_is_exact_without_flops_and_noted_with_them(flops):
    x = torch.ones(64, 4 * KiB)
    with measure(flops=flops) as step:
        torch.vmap(lambda row: row.sin().cos().exp().tanh())(x)
    assert step.peak == about(2 * MiB) or (flops and notes.KEPT_ALIVE in step.notes)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_data_loaders_workers_run_undisturbed():
    model = nn.Linear(8, 8, bias=False)
    with measure() as step:
        for batch in DataLoader(
            torch.ones(16, 8), 4, num_workers=1, multiprocessing_context="fork"
        ):
            model(batch)
    assert step.flops == 2 * 16 * 8 * 8


def raise_timeout(number, frame):
    raise TimeoutError


def raise_timeout_with_any_arguments(*arguments):
    raise TimeoutError


@pytest.mark.parametrize("handler", [raise_timeout, raise_timeout_with_any_arguments])
def test_a_signal_handlers_exception_reaches_the_block_from_inside_the_recorder(handler):
    class Interrupted(torch.nn.Linear):
        def modules(self):  # Only the recorder calls this.
            signal.raise_signal(signal.SIGUSR1)

    model, before = Interrupted(4, 4), signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError), measure():
            model(torch.ones(4))
    finally:
        signal.signal(signal.SIGUSR1, before)
    with measure() as step:
        torch.ones(256)
    assert step.peak == 256 * 4
