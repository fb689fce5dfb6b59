"""Shapes are switched off while an elementwise optimizer runs, and no figure shows it."""

import importlib

import pytest
import torch
from torch import nn

from pytest_torchmem import measure
from pytest_torchmem.recording.shared_profiler import PROFILER
from tests.support.allocator import allocator_peak

LAYERS, WIDTH, ROWS = 20, 8, 3
FORWARD = LAYERS * 2 * ROWS * WIDTH * WIDTH


def set_up(kind=torch.optim.Adam):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    optimizer, batch = kind(model.parameters()), torch.ones(ROWS, WIDTH, requires_grad=True)

    def step():
        model(batch).sum().backward()
        optimizer.step()

    return step, (model, optimizer, batch)


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD"]
)
def test_the_figures_of_two_steps(name, monkeypatch):
    kind = getattr(torch.optim, name)
    module, loop = importlib.import_module(kind.__module__), f"_single_tensor_{name.lower()}"
    update, shapes = getattr(module, loop), []

    def spy(*arguments, **keywords):
        shapes.append(PROFILER.records_shapes)
        update(*arguments, **keywords)

    def build():
        step, tracked = set_up(kind)
        return lambda: (step(), step()), tracked

    expected = allocator_peak(build)
    monkeypatch.setattr(module, loop, spy)
    steps, tracked = build()
    with measure(tracked) as outer, measure(tracked) as inner:
        steps()
    assert shapes == [False, False]
    for result in (outer, inner):
        assert result.peak + result.workspace == expected
        assert (result.flops_forward, result.flops_backward) == (2 * FORWARD, 4 * FORWARD)
        assert result.notes == ()


def test_products_count_again_after_an_update_that_raised():
    step, (model, optimizer, batch) = set_up()
    step()
    optimizer.state[model[-1].weight]["exp_avg"] = torch.ones(WIDTH + 1)
    with measure() as result:
        with pytest.raises(RuntimeError, match="size"):
            optimizer.step()
        model(batch)
    assert result.flops == FORWARD


def test_a_rule_for_one_of_its_operators_gets_its_shapes(torchmem):
    torchmem.register_flops(torch.ops.aten.sqrt)(lambda shape: shape.numel())
    step, _ = set_up()
    with measure() as result:
        step()
    assert result.flops_optimizer == LAYERS * WIDTH * WIDTH


def test_the_products_of_a_subclass_count():
    class Rotated(torch.Tensor):
        def addcdiv_(self, *arguments, **keywords):
            return self @ self

    weights = [torch.ones(WIDTH, WIDTH).as_subclass(Rotated) for _ in range(LAYERS)]
    for weight in weights:
        weight.requires_grad_().grad = torch.ones(WIDTH, WIDTH)
    optimizer = torch.optim.Adam(weights)
    with measure() as result:
        optimizer.step()
    assert result.flops_optimizer == LAYERS * 2 * WIDTH**3
