"""Steps that follow no polynomial say so, and still get their degree."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_torchmem import measure_scaling
from tests.profilers.scaling.predictions import TINY, assert_predicts, estimates_in

SIZES = [16, 32, 48, 64, 80]


def prefixes(n):
    return [torch.ones(length) for length in range(1, n + 1)]


def chunked(n):
    x = torch.ones(n, 2)
    for queries in x.split(24):
        queries @ x.T


def padded(n):
    return torch.ones(n + -n % 64, n + -n % 64)


def branching(n):
    return torch.ones(n, n) if n > 40 else torch.zeros(100 * n)


@pytest.mark.parametrize(
    ("step", "sizes", "degree", "elements", "reason"),
    [
        (prefixes, TINY, 2, 6400 * 6401 // 2, "different operators (aten::ones at "),
        (prefixes, [2, 4, 8], 2, 6400 * 6401 // 2, "different operators"),
        (chunked, SIZES, 1, 6400 * (2 + 24), "different operators"),
        (branching, SIZES, 2, 6400**2, "different operators"),
        (branching, SIZES[:4], 2, 6400**2, "different operators"),
        (padded, SIZES, 2, 6400**2, "is rounded"),
        (lambda n: torch.ones(n // 3), SIZES, 1, 6400 // 3, "is rounded"),
        # These five lie on a cubic.
        (lambda n: torch.ones((n + 8) // 32 * 32 + 32), [24, 40, 56, 72, 88], 1, 6432, "rounded"),
        (lambda n: torch.ones(n, min(n, 32)), SIZES, 1, 6400 * 32, "no polynomial"),
        (lambda n: torch.ones(n + 1, n + 1), [4, 8, 12], 2, 6401**2, "too few sizes"),
        (lambda n: torch.ones(n, n, n), [4, 5, 7], 3, 6400**3, "too few sizes"),
        (lambda n: torch.ones(n, n)[0, :1].nonzero(), SIZES[:3], 2, 6400**2, "depends on the data"),
        (lambda n: torch.ones(100 - n), SIZES, 0, 20, "falls as n grows"),
    ],
)
def test_the_degree_the_estimate_and_the_reason(step, sizes, degree, elements, reason):
    growth = measure_scaling(step, sizes=sizes)
    assert (growth.degree("peak"), growth.is_exact("peak")) == (degree, False)
    assert growth.predict("peak", 6400) == pytest.approx(4 * elements, rel=0.01)
    assert reason in estimates_in(growth)[0]
    assert "~" in str(growth)
    assert growth.is_exact("weights")


def test_decoding_token_by_token_is_quadratic():
    model = nn.Linear(16, 16)

    def step(n):
        keys, outputs = torch.zeros(0, 16), []
        for _ in range(n):
            query = model(torch.ones(1, 16))
            keys = torch.cat([keys, query])
            outputs.append((query @ keys.T).softmax(-1) @ keys)
        torch.cat(outputs).sum().backward()

    growth = measure_scaling(step, model, sizes=[2, 4, 6, 8])
    assert [growth.degree(figure) for figure in ("peak", "activations", "flops")] == [2, 2, 2]
    assert not growth.is_exact("flops")
    assert_predicts(growth, step, model, n=100)


def test_strides_and_pooling_that_round():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 7, 2, 3), nn.MaxPool2d(3, 2, 1), nn.Conv2d(2, 8, 3), nn.MaxPool2d(2)
    )

    def step(n):
        model(torch.ones(1, 1, n, n)).sum().backward()

    growth = measure_scaling(step, model, sizes=[33, 41, 50, 63, 70])
    assert (growth.degree("activations"), growth.is_exact("activations")) == (2, False)
    assert_predicts(growth, step, model, n=800)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_pages_that_an_lstm_saves_are_not_taken_for_a_constant():
    model = nn.LSTM(2, 2)
    growth = measure_scaling(lambda n: model(torch.ones(n, 1, 2)), model, sizes=[2, 3, 4])
    assert (growth.degree("activations"), growth.is_exact("activations")) == (1, False)


def test_state_that_grows_with_every_call_adds_no_degree():
    model = nn.Module()
    model.register_buffer("cache", torch.empty(0))

    def step(n):
        model.cache = torch.cat([model.cache, torch.ones(n)])

    growth = measure_scaling(step, model, sizes=TINY)
    assert (growth.degree("buffers"), growth.degree("peak")) == (1, 1)
    assert "grows with every call" in estimates_in(growth)[0]


def masked(n, data):
    values = torch.randn(n)
    data.kept = values[values > 0]


def masked_alike_in_each_call(n, data):
    data.kept = data.values[:n][data.values[:n] > 0]


def random_length(n, data):
    data.kept = torch.ones(random.randint(n // 2, n))


def experts(n, data):
    rows = data.values[:n, None]
    choices = functional.linear(rows, torch.tensor([[1.0], [-1.0]])).argmax(-1)
    data.kept = [rows[choices == expert].exp() for expert in range(2)]


@pytest.mark.parametrize("seeds", [3, pytest.param(100, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("step", [masked, masked_alike_in_each_call, random_length, experts])
def test_chance_does_not_move_a_degree(step, seeds):
    found = set()
    for seed in range(seeds):
        torch.manual_seed(seed)
        random.seed(seed)
        data = nn.Module()
        data.values = torch.randn(80)
        growth = measure_scaling(lambda n, data=data: step(n, data), sizes=SIZES[: 3 + seed % 3])
        found.add((growth.degree("peak"), growth.degree("retained"), growth.is_exact("peak")))
    assert found == {(1, 1, False)}


def test_a_quadratic_tensor_shows_beside_noise():
    def step(n):
        noise = torch.ones(random.randint(1000, 4000))
        return noise, torch.ones(n, n)

    random.seed(0)
    growth = measure_scaling(step, sizes=TINY)
    assert growth.degree("peak") == 2
    assert growth.predict("peak", 10_000) == pytest.approx(4 * 10_000**2, rel=0.01)
    assert "calls with the same n differ" in estimates_in(growth)[0]
