"""``measure_steps``."""

import itertools

import pytest
import torch
from torch import nn

from pytest_torchmem import measure_steps
from tests.support.sizes import F32, KiB


def kibibyte():
    return torch.ones(KiB // F32)


def test_the_figures_are_those_of_one_steady_step():
    model, batch = nn.Linear(32, 32, bias=False), torch.ones(4, 32)
    optimizer, calls = torch.optim.Adam(model.parameters()), itertools.count()

    def step():
        next(calls)
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    result = measure_steps(step, warmup=2, steps=4, name="loop")
    assert next(calls) == 6
    assert (result.name, result.leak, result.notes) == ("loop", 0, ())
    assert result.flops == 2 * 2 * 4 * 32 * 32
    assert result.optimizer == (2 * 32 * 32 + 1) * F32
    assert result.layers[""].calls == 1


def test_a_leak_names_its_layer_and_line():
    class Logger(nn.Module):
        def forward(self, history):
            history.append(torch.ones(KiB))

    model, history = nn.Sequential(Logger()), []
    result = measure_steps(lambda: model(history))
    assert result.leak == result.layers["0"].leak == KiB * F32
    assert result.sources["leak"][0].text == "history.append(torch.ones(KiB))"


def test_a_value_that_each_step_replaces_is_no_leak():
    state = {}
    assert measure_steps(lambda: state.update(last=kibibyte())).leak == 0


def test_cyclic_garbage_is_no_leak():
    def step():
        cycle = [kibibyte()]
        cycle.append(cycle)

    result = measure_steps(step)
    assert (result.leak, result.retained) == (0, KiB)


def test_an_optimizer_in_a_reference_cycle_is_no_leak():
    model, batch = nn.Linear(32, 32, bias=False), torch.ones(4, 32)

    def step():
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        optimizer.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        model(batch).sum().backward()
        optimizer.step()

    result = measure_steps(step)
    assert (result.leak, result.optimizer) == (0, 32 * 32 * F32)


def test_a_model_in_a_reference_cycle_is_no_leak():
    def step():
        model = nn.Linear(32, 32, bias=False)
        model.register_forward_hook(lambda *_: setattr(model, "has_run", True))
        model(torch.ones(4, 32))

    result = measure_steps(step)
    assert (result.leak, result.weights) == (0, 32 * 32 * F32)


def test_a_leak_on_every_other_step_shows_with_a_note():
    history, calls = [], itertools.count()
    result = measure_steps(lambda: next(calls) % 2 or history.append(kibibyte()), steps=4)
    assert result.leak == KiB // 2
    assert "unevenly" in result.notes[0]


def test_steps_with_different_peaks_are_noted():
    sizes = itertools.cycle([1, 100])
    result = measure_steps(lambda: torch.ones(next(sizes)))
    assert result.peak == F32
    assert "peaks differ" in result.notes[0]


@pytest.mark.parametrize("counts", [{"steps": 0}, {"warmup": -1}, {"steps": 2.5}])
def test_impossible_counts(counts):
    with pytest.raises(ValueError, match=f"{next(iter(counts))} must be a whole number"):
        measure_steps(kibibyte, **counts)


def test_a_model_in_place_of_the_step():
    with pytest.raises(TypeError, match="function that runs one step"):
        measure_steps(nn.Identity())
