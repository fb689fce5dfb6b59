"""The state of any optimizer."""

import pytest
import torch
from torch import nn

from pytest_torchmem import measure
from tests.support.sizes import F32

PARAMETERS = 64 * 32


def one_step(model, optimizer, *tracked):
    with measure(*tracked) as step:
        model(torch.ones(2, 64, dtype=model.weight.dtype)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return step


@pytest.mark.parametrize(
    ("build", "numbers"),
    [
        (torch.optim.SGD, 0),
        (lambda p: torch.optim.SGD(p, momentum=0.9), PARAMETERS),
        (lambda p: torch.optim.AdamW(p, fused=True), 2 * PARAMETERS + 1),
        (lambda p: torch.optim.Adam(p, amsgrad=True, foreach=True), 3 * PARAMETERS + 1),
        (torch.optim.Adagrad, PARAMETERS + 1),
        (torch.optim.Adafactor, 64 + 32 + 1),
    ],
)
def test_torchs_optimizers(build, numbers):
    model = nn.Linear(64, 32, bias=False)
    step = one_step(model, build(model.parameters()))
    assert step.optimizer == step.layers[""].optimizer == numbers * F32
    assert step.weights == step.gradients == PARAMETERS * F32
    assert step.retained == 0


class Homemade:
    def __init__(self, parameters):
        self.parameters = list(parameters)
        self.velocities = [torch.zeros_like(p, dtype=torch.int8) for p in self.parameters]

    def step(self):
        pass

    def zero_grad(self):
        pass


def test_an_optimizer_that_is_no_subclass():
    model = nn.Linear(64, 32, bias=False)
    assert one_step(model, Homemade(model.parameters())).optimizer == PARAMETERS


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()


def test_a_wrapped_optimizer_counts_once():
    model = nn.Linear(64, 32, bias=False)
    optimizer = Wrapper(torch.optim.SGD(model.parameters(), momentum=0.9))
    assert one_step(model, optimizer, optimizer).optimizer == PARAMETERS * F32


def test_mixed_precision_adam_takes_zeros_16_bytes_a_parameter():
    model = nn.Linear(64, 32, bias=False).bfloat16()
    master = model.weight.detach().float().requires_grad_()
    optimizer = torch.optim.Adam([master])
    with measure() as step:
        model(torch.ones(2, 64).bfloat16()).sum().backward()
        master.grad = model.weight.grad.float()
        optimizer.step()
        optimizer.zero_grad()
    assert step.weights + step.gradients + step.optimizer == 16 * PARAMETERS + F32
    assert step.weights == step.gradients == 2 * PARAMETERS


def test_a_soft_prompt_is_a_weight_not_a_master_copy():
    model, prompt = nn.Linear(64, 32, bias=False), torch.ones(5, 64, requires_grad=True)
    model.requires_grad_(False)
    optimizer = torch.optim.SGD([prompt])
    with measure() as step:
        model(prompt).sum().backward()
        optimizer.step()
    assert (step.weights, step.optimizer) == ((PARAMETERS + 5 * 64) * F32, 0)
    assert step.gradients == 5 * 64 * F32


def hook_with_an_optimizer(parameter):
    optimizer = torch.optim.SGD([parameter])

    def hook(parameter):
        optimizer.step()
        optimizer.zero_grad()

    return hook


def update_by_hand(parameter):
    parameter.data.sub_(parameter.grad)
    parameter.grad = None


@pytest.mark.parametrize("make_hook", [hook_with_an_optimizer, lambda parameter: update_by_hand])
def test_updates_in_the_backward_pass_hold_one_gradient_at_a_time(make_hook):
    model = nn.Sequential(nn.Linear(64, 32, bias=False), nn.Linear(32, 8, bias=False))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(make_hook(parameter))
    with measure() as step:
        model(torch.ones(2, 64)).sum().backward()
    assert step.gradients == step.layers["0"].gradients == PARAMETERS * F32


def test_an_average_of_the_weights_is_no_activation():
    model, average = (nn.Linear(64, 32, bias=False) for _ in range(2))
    with measure(average) as step:
        for _ in range(3):
            model(torch.ones(2, 64)).sum().backward()
            average.weight.data = average.weight.data.lerp(model.weight.data, 0.1)
    assert (step.weights, step.activations) == (2 * PARAMETERS * F32, (2 * 64 + 1) * F32)
