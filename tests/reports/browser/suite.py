"""A user's tests. With ``BAD=1``, twelve of them fail, each in its own way."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional

BAD = bool(os.environ.get("BAD"))


def mlp(width=256, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(128, width), activation(), nn.Linear(width, 10))


def train(torchmem, model, rows=64, optimizer=None):
    batch = torch.randn(rows, 128)
    with torchmem.measure(model):
        model(batch).sum().backward()
        if optimizer:
            optimizer(model.parameters()).step()


def attend(n, *, eager):
    q = torch.randn(1, 4, n, 32, requires_grad=True)
    mixed = (
        (q @ q.mT).softmax(-1) @ q if eager else functional.scaled_dot_product_attention(q, q, q)
    )
    mixed.sum().backward()


def multiply(torchmem, times):
    matrix = torch.randn(128, 128)
    with torchmem.measure():
        for _ in range(times):
            matrix @ matrix


@pytest.mark.parametrize("n", [100, 10, 9])
def test_alike(torchmem, n):
    train(torchmem, mlp(8))


def test_empty(torchmem):
    with torchmem.measure():
        pass


@pytest.mark.memory_budget(peak="48 MiB", flops="1 PFLOP")
def test_transformer_with_a_name_that_is_much_too_long_for_the_screen_of_a_phone(torchmem):
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    train(torchmem, nn.TransformerEncoder(layer, 8), 256, torch.optim.AdamW)


def test_loop(torchmem):
    def step(n):
        return [torch.ones(n // 3 * 1000 + n % 7) for _ in range(n)]

    torchmem.measure_scaling(step, sizes=[10, 20, 30, 40])


def test_simulated(torchmem):
    with torchmem.simulate("a100-80gb"), torchmem.measure():
        torch.empty(2**18 + 2**10, 1000, device="cuda")


def test_smaller(torchmem):
    train(torchmem, mlp(), 64 if BAD else 512)


def test_batch(torchmem):
    train(torchmem, mlp(), 512 if BAD else 64)


def test_wider(torchmem):
    train(torchmem, mlp(512 if BAD else 256))


def test_activation(torchmem):
    train(torchmem, mlp(activation=nn.GELU if BAD else nn.ReLU), 1024)


def test_optimizer(torchmem):
    train(torchmem, mlp(), 8, torch.optim.AdamW if BAD else torch.optim.SGD)


def test_leak(torchmem):
    model, history = mlp(), []

    def step():
        out = model(torch.randn(256, 128))
        out.sum().backward()
        if BAD:
            history.append(out.detach())

    torchmem.measure_steps(step, model)


@pytest.mark.memory_budget(peak="4 MiB")
def test_budget(torchmem):
    with torchmem.measure():
        torch.empty(2**20 * (6 if BAD else 3), dtype=torch.uint8)


@pytest.mark.memory_budget(flops="30 MFLOP")
def test_flop_budget(torchmem):
    multiply(torchmem, 12 if BAD else 2)


def test_more_work(torchmem):
    multiply(torchmem, 3 if BAD else 2)


def test_lost(torchmem):
    model = mlp()
    with torchmem.measure(model, flops=not BAD):
        model(torch.randn(64, 128))


@pytest.mark.parametrize("name", ["renamed" if BAD else "old"])
def test_missing(torchmem, name):
    train(torchmem, mlp())


def test_attention(torchmem):
    torchmem.measure_scaling(lambda n: attend(n, eager=BAD), sizes=[8, 16, 24, 32, 40])


@pytest.mark.memory_budget(peak="64 MiB" if BAD else "64 GiB", at=8192)
def test_long_context(torchmem):
    torchmem.measure_scaling(lambda n: attend(n, eager=True), sizes=[8, 16, 24, 32, 40])
