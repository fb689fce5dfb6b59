"""What each memory figure of ``measure`` counts."""

import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from pytest_torchmem import MeasurementError, measure
from tests.support.sizes import F32, KiB, MiB, about, bytes_of


def test_a_plain_step():
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 128))
    batch, optimizer = torch.randn(64, 256), torch.optim.AdamW(model.parameters())
    with measure() as step:
        model(batch).sum().backward()
        optimizer.step()
    weights = (257 * 512 + 513 * 128) * F32
    assert (step.weights, step.buffers, step.gradients) == (weights, 0, weights)
    assert step.optimizer == 2 * weights + 4 * F32
    assert step.activations == about(2 * 64 * 512 * F32)
    assert step.total == 4 * weights + 4 * F32 + step.activations
    assert step.retained == 0
    assert step.flops_forward == 2 * 64 * (256 * 512 + 512 * 128)
    assert step.flops_backward == 2 * 64 * (256 * 512 + 2 * 512 * 128)
    assert (step.name, step.device, step.leak) == ("step", "cpu", None)
    assert step.notes == step.uncounted == ()
    assert step.devices["cpu"].peak == step.peak


def test_two_steps_in_one_block():
    model, batch = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.randn(128, 64)
    optimizer = torch.optim.SGD(model.parameters())
    with measure() as steps:
        for rows in (32, 128):
            model(batch[:rows]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert steps.flops == 2 * 2 * (32 + 128) * 64 * 64
    assert steps.activations == about(128 * 64 * F32)
    assert steps.gradients == 65 * 64 * F32
    assert steps.layers["0"].calls == 2


def test_the_backward_of_gather_needs_one_gradient():
    x, columns = torch.randn(1024, 1024, requires_grad=True), torch.arange(8).expand(1024, 8)
    loss = x.gather(1, columns).sum()
    with measure() as step:
        loss.backward()
    assert step.peak == about(4 * MiB)


def test_temporaries_inside_a_composite_operator():
    x = torch.randn(1024, 1024)
    with measure() as step:
        x.logsumexp(1)
    assert step.peak == 4 * MiB + 2 * 1024 * F32


def test_buffers_and_frozen_weights():
    model = nn.Sequential(nn.Linear(16, 32).requires_grad_(False), nn.BatchNorm1d(32))
    with measure() as step:
        model(torch.randn(8, 16)).sum().backward()
    assert step.weights == (17 * 32 + 2 * 32) * F32
    assert step.gradients == 2 * 32 * F32
    assert step.buffers == 2 * 32 * F32 + 8


def test_a_sparse_gradient_counts_its_rows_and_indices():
    model, tokens = nn.Embedding(1000, 64, sparse=True), torch.arange(10)
    with measure() as step:
        (model(tokens) * 2).sum().backward()
    assert step.gradients == 10 * 64 * F32 + 10 * 8


def test_a_model_that_is_born_and_dies_in_the_block():
    with measure() as step:
        model = nn.Linear(64, 64)
        model(torch.randn(1, 64)).sum().backward()
        alive = weakref.ref(model.weight)
        del model
        assert alive() is None
    assert step.weights == step.gradients == 65 * 64 * F32
    assert step.retained == 0


def test_gradients_older_than_the_block_are_released_by_zero_grad():
    model = nn.Linear(512, 512, bias=False)
    model(torch.randn(1, 512)).sum().backward()
    with measure(model) as step:
        model.zero_grad()
        torch.ones(MiB // F32)
    assert step.gradients == MiB
    assert step.peak == 2 * MiB


def test_a_lazy_module_counts_once_it_has_weights():
    model = nn.LazyLinear(32)
    with measure(model) as step:
        model(torch.randn(4, 16)).sum().backward()
    assert step.weights == step.gradients == 17 * 32 * F32
    assert step.layers[""].class_name == "Linear"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_only_the_output(mode):
    model, batch = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 4)), torch.ones(32, 8)
    with measure() as step, mode():
        model(batch)
    assert step.activations == 32 * 4 * F32
    assert step.peak == step.weights + 2 * 32 * 256 * F32


def test_autocast_keeps_half_precision_copies():
    model, batch = nn.Linear(64, 32, bias=False), torch.randn(16, 64, requires_grad=True)
    with measure() as step:
        with torch.autocast("cpu"):
            loss = model(batch).sum()
        loss.backward()
    assert step.activations == about((64 * 32 + 16 * 64) * 2)


def test_activations_do_not_apply_without_a_module_or_a_backward_pass():
    with measure() as step:
        torch.ones(8)
    assert step.activations is None


@dataclass
class Batch:
    pixels: torch.Tensor
    label: str


@pytest.mark.parametrize(
    "wrap",
    [lambda t: t, lambda t: {"a": [t, t[:1]]}, lambda t: Batch(t, "cat"), lambda t: iter([t])],
)
def test_a_tracked_tensor_counts_once_in_any_container(wrap):
    tensor = torch.ones(KiB)
    with measure(wrap(tensor)) as step:
        pass
    assert (step.peak, step.weights) == (KiB * F32, 0)


def test_parameters_without_a_module_are_weights():
    parameters = [nn.Parameter(torch.ones(8, 8))]
    with measure(parameters) as step:
        parameters[0].square().sum().backward()
    assert step.weights == step.gradients == bytes_of(parameters)


@pytest.mark.parametrize(("argument", "hint"), [("train", "name='train'"), (3, "this int")])
def test_an_argument_with_nothing_to_track(argument, hint):
    with pytest.raises(TypeError, match=hint):
        measure(argument)


def test_reading_too_early():
    with measure() as step, pytest.raises(MeasurementError, match="after the `with`"):
        _ = step.peak


def test_str_is_a_table():
    model = nn.Sequential(nn.Linear(256, 256, bias=False))
    with measure(name="demo") as step:
        model(torch.ones(1, 256))
    rows = [line.split() for line in str(step).splitlines()]
    assert ["weights", "256.0", "KiB", "262,144"] in rows
    assert rows[0][:3] == ["demo", "on", "cpu"]
    assert any(row[:2] == ["0", "(Linear)"] for row in rows)
