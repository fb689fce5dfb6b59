"""Weights count, however the block reaches them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_torchmem import measure
from tests.support.sizes import F32, MiB

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(1024, 1024))
        self.reset()

    def reset(self):
        nn.init.zeros_(self.table)

    def encode(self, index):
        return self.table[index]

    def __getitem__(self, index):
        return self.table[index]

    @property
    def first(self):
        return self.table[0].clone()


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.encode(3),
        lambda model: model[torch.arange(2)],
        lambda model: model.first,
        lambda model: functional.linear(torch.ones(1024), model.table),
    ],
)
def test_a_module_that_is_used_and_never_called(use):
    model = Table()
    with measure() as step:
        use(model)
    assert (step.weights, step.peak // MiB, step.notes) == (4 * MiB, 4, ())


def test_one_that_the_block_builds_counts_as_it_is_when_used():
    with measure() as step:
        Table().half().encode(3).sum().backward()
    assert step.weights == step.gradients == 2 * MiB


def test_one_that_the_block_only_builds_is_no_model_yet():
    with measure() as step:
        _model = Table()
    assert (step.weights, step.retained) == (0, 4 * MiB)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("warm", [True, False])
def test_a_compiled_function(backend, warm):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU())
    _around = nn.Sequential(model, nn.Linear(8, 8))
    predict, batch = torch.compile(lambda x: model(x), backend=backend), torch.ones(2, 64)
    torch.compiler.reset()
    if warm:
        predict(batch)
    with measure() as step:
        predict(batch).sum().backward()
    assert step.weights == step.gradients == (64 + 2) * 64 * F32
    assert (step.buffers, list(step.layers)[:4]) == (2 * 64 * F32 + 8, ["", "0", "1", "2"])


def test_a_compiled_function_with_a_parameter_of_no_module():
    prompt = nn.Parameter(torch.ones(64))
    predict = torch.compile(lambda: prompt * 2, backend="eager")
    with measure() as step:
        predict()
    assert step.weights == prompt.nbytes


@pytest.mark.parametrize("passed_in", [True, False])
def test_a_frozen_module(passed_in):
    model = torch.jit.freeze(torch.jit.script(nn.Linear(64, 32).eval()))
    with measure(model if passed_in else None) as step:
        model(torch.ones(2, 64))
    assert (step.weights, step.flops) == ((64 + 1) * 32 * F32, 2 * 2 * 64 * 32)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.second, self.norm = nn.Conv2d(8, 8, 1, groups=2), nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 4)

    def forward(self, x, twice: bool = True):
        x = functional.max_pool2d(functional.hardswish(self.first(x)), 2)
        if twice:
            x = x + self.norm(self.second(x))
        return self.head(x.mean((2, 3)))


class Repeated(Residual):
    def forward(self, x):
        x = self.first(x)
        while bool(x.sum() > 1e9):
            x = self.second(x)
        return x


def for_inference(model):
    return torch.jit.optimize_for_inference(torch.jit.script(model.eval()))


@needs_onednn
def test_the_convolutions_of_optimize_for_inference():
    model = for_inference(nn.Conv2d(64, 64, 3))
    with measure() as step:
        model(torch.ones(1, 64, 64, 64))
    assert (step.flops, step.uncounted) == (2 * 62 * 62 * 64 * 64 * 9, ())
    assert step.weights == (64 * 9 + 1) * 64 * F32


@needs_onednn
@pytest.mark.parametrize("twice", [True, False])
def test_those_behind_other_layers_and_branches(twice):
    model = for_inference(Residual())
    with measure() as step:
        model(torch.ones(2, 3, 16, 16), twice=twice)
    per_sample = 8 * 8 * (8 * 3 * 9) + twice * 4 * 4 * (8 * 4) + 8 * 4
    assert (step.flops, step.uncounted) == (2 * 2 * per_sample, ())


@needs_onednn
def test_those_that_depend_on_data_are_uncounted():
    model = for_inference(Repeated())
    with measure() as step:
        model(torch.ones(2, 3, 16, 16))
    assert step.uncounted == ("prim::mkldnn_convolution",)


@pytest.mark.parametrize(
    "use",
    [
        lambda table: table @ table[0],
        lambda table: functional.embedding(torch.arange(2), table),
        lambda table: table.add_(1),
        lambda table: torch._foreach_mul_([table], 2),
    ],
)
def test_bare_tensors_that_outweigh_the_peak_are_noted_until_they_are_tracked(use):
    table = torch.ones(1024, 1024)
    with measure() as untracked:
        use(table)
    with measure(table) as tracked:
        use(table)
    (note,) = untracked.notes
    assert (note.code, "4.0 MiB" in note, tracked.notes) == ("untracked-tensors", True, ())


@pytest.mark.parametrize(
    "use",
    [
        lambda data: data[:2].sum(),
        lambda data: data[0].expand(4096, -1).sum(),
        lambda data: data.new_zeros(2),
        lambda data: data * 2,
    ],
)
def test_a_slice_of_a_data_set_or_an_input_no_larger_than_the_peak_is_not(use):
    data = torch.ones(1024, 1024)
    with measure() as step:
        use(data)
    assert step.notes == ()
