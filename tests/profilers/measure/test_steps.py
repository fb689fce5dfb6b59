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


@pytest.mark.parametrize("cycle", [[1, 100], [100, 1], [1, 100, 1], [1, 1, 100], [100, 1, 1]])
def test_the_highest_steady_step_is_the_one_that_counts(cycle):
    sizes = itertools.cycle(cycle)
    result = measure_steps(lambda: torch.ones(next(sizes)))
    assert (result.peak, result.workspace) == (100 * F32, 0)
    assert [note.code for note in result.notes] == ["uneven-peaks"]


def test_each_figure_is_that_of_its_own_highest_step():
    teacher, square, calls = nn.Linear(8, 8, bias=False), torch.ones(8, 8), itertools.count()
    result = measure_steps(lambda: teacher(square) if next(calls) % 3 == 2 else kibibyte())
    assert result.peak == teacher.weight.nbytes + KiB
    assert result.flops == result.flops_forward == result.layers[""].flops == 2 * 8**3
    assert (result.activations, result.layers[""].calls) == (square.nbytes, 1)


def test_steps_that_differ_only_in_flops_are_noted():
    square, repeats = torch.ones(8, 8), itertools.cycle([1, 2])
    result = measure_steps(lambda: [(square @ square).shape for _ in range(next(repeats))])
    assert result.flops == 2 * 2 * 8**3
    assert "FLOPs differ" in result.notes[0]


def test_a_first_step_that_fills_a_cache_is_not_steady():
    cache = []

    def step():
        if not cache:
            cache.append(torch.ones(100 * KiB))
        kibibyte()

    result = measure_steps(step, warmup=0)
    assert (result.peak, result.retained, result.leak) == (KiB, 0, 0)
    assert "uneven-peaks" in [note.code for note in result.notes]


class Totals:
    def __init__(self):
        self.total, self.losses = torch.zeros(()), []

    def in_place(self, loss):
        self.total += loss

    def anew(self, loss):
        self.total = self.total + loss

    def detached(self, loss):
        self.total += loss.detach()

    def latest(self, loss):
        self.total = loss

    def in_a_cycle(self, loss):
        cycle = [loss]
        cycle.append(cycle)


@pytest.mark.parametrize("scale", [None, 4])
@pytest.mark.parametrize(
    ("keep", "line"),
    [
        (Totals.in_place, "self.total += loss"),
        (Totals.anew, "self.total = self.total + loss"),
        (Totals.detached, None),
        (Totals.latest, None),
        (Totals.in_a_cycle, None),
    ],
)
def test_a_growing_autograd_graph_is_noted_with_its_line(keep, line, scale):
    model, totals = nn.Linear(4, 4), Totals()

    def step():
        loss = model(torch.ones(4)).sum()
        (loss / scale if scale else loss).backward()
        keep(totals, loss)
        (loss * 100).item()

    result = measure_steps(step)
    assert result.leak == 0
    assert [(note.code, f"`{line}`" in note) for note in result.notes] == (
        [("growing-graph", True)] if line else []
    )


@pytest.mark.parametrize("counts", [{"steps": 0}, {"warmup": -1}, {"steps": 2.5}])
def test_impossible_counts(counts):
    with pytest.raises(ValueError, match=f"{next(iter(counts))} must be a whole number"):
        measure_steps(kibibyte, **counts)


def test_a_model_in_place_of_the_step():
    with pytest.raises(TypeError, match="function that runs one step"):
        measure_steps(nn.Identity())
