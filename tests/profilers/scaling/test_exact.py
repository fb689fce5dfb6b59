"""Steps whose every size runs the same operators."""

import pickle

import pytest
import torch
from torch import nn

from pytest_torchmem import measure_scaling, measure_steps, simulate
from pytest_torchmem.curves import Curve
from pytest_torchmem.measurement import curves_of
from pytest_torchmem.multiprocess.serialization import decode, encode
from tests.profilers.scaling.predictions import TINY, assert_predicts, estimates_in


def curve_of(growth, figure):
    return curves_of(growth.measurements[max(growth.measurements)])[figure]


def three_in_turn(n):
    torch.empty(10_000)
    torch.empty(n, 200)
    torch.empty(n, n)


def test_the_peak_moves_to_places_where_no_size_had_it():
    growth = measure_scaling(three_in_turn, sizes=TINY)
    assert {one.peak for one in growth.measurements.values()} == {10_000 * 4}
    assert (growth.degree("peak"), growth.is_exact("peak"), growth.notes) == (2, True, ())
    for n in (1, 50, 51, 200, 201, 10**9):
        assert growth.predict("peak", n) == 4 * max(10_000, 200 * n, n * n)


def test_a_curve_keeps_only_what_is_ever_the_largest_and_crosses_processes():
    def step(n):
        three_in_turn(n)
        for rows in range(1, 50):
            torch.empty(rows * n + 10_000 - 200 * rows)

    growth = measure_scaling(step, sizes=TINY)
    curve = curve_of(growth, "peak")
    assert [one.numerators for one in curve.polynomials] == [(40_000,), (0, 800), (0, 0, 4)]
    assert decode(encode(curve), Curve) == curve
    assert pickle.loads(pickle.dumps(growth)).predict("peak", 1000) == 4 * 1000**2


@pytest.mark.parametrize(
    "clears", ["to none", pytest.param("to zero", marks=pytest.mark.sweep), "never"]
)
def test_a_training_step_with_state_that_its_first_call_makes(clears):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(n):
        if clears != "never":
            optimizer.zero_grad(set_to_none=clears == "to none")
        model(torch.randn(2, n, 16)).sum().backward()
        optimizer.step()

    # Nothing is passed in, so the model and the optimizer are found late.
    growth = measure_scaling(step, sizes=TINY)
    degrees = {f: growth.degree(f) for f in ("weights", "optimizer", "activations", "flops")}
    assert degrees == {"weights": 0, "optimizer": 0, "activations": 2, "flops": 2}
    assert not estimates_in(growth)
    assert_predicts(growth, step, n=301)
    assert growth.measurements[8].peak == measure_steps(lambda: step(8), steps=1).peak


def test_it_names_the_line_and_the_layer_of_the_highest_degree():
    class Scores(nn.Module):
        def forward(self, x):
            return (x @ x.T).sum() + x

    model = nn.Sequential(nn.Linear(8, 512), Scores(), Scores(), nn.Linear(512, 8))
    growth = measure_scaling(lambda n: model(torch.ones(n, 8)), model, sizes=TINY)
    first, second, *_ = curve_of(growth, "peak").lines
    assert (first.degree, first.amount, first.layer) == (2, 16 * 16 * 4, "1")
    assert (first.operator, first.text) == ("aten::matmul", "return (x @ x.T).sum() + x")
    assert (first.filename, second.degree) == (__file__, 1)
    assert growth.degree("activations") == 1
    assert "n^2 aten::matmul 1 " in " ".join(str(growth).split())


def test_n_may_be_the_width_of_a_model_that_the_step_builds():
    growth = measure_scaling(lambda n: nn.Linear(n, n)(torch.ones(n)).sum().backward(), sizes=TINY)
    assert growth.predict("weights", 999) == growth.predict("gradients", 999) == 4 * 999 * 1000
    assert growth.is_exact("total")


def test_a_model_that_only_a_cycle_keeps_is_not_counted_in_the_next_call():
    def step(n):
        model = nn.Linear(n, 1, bias=False)
        model.cycle = [model]
        model(torch.ones(n))

    assert measure_scaling(step, sizes=[2, 3, 4]).predict("weights", 100) == 100 * 4


def test_a_cache_that_each_size_replaces_counts_at_its_own_size():
    model = nn.Module()
    model.register_buffer("mask", torch.empty(0))

    def step(n):
        if len(model.mask) < n:
            model.mask = torch.ones(n, n)
        model.last = model.mask.sum(0)

    growth = measure_scaling(step, model, sizes=TINY[::-1])
    assert (growth.predict("buffers", 100), growth.predict("retained", 100)) == (40_000, 400)
    assert (growth.predict("peak", 100), growth.notes) == (40_400, ())
    assert curve_of(growth, "buffers").lines[0].text == "model.mask = torch.ones(n, n)"


@pytest.mark.parametrize(
    ("step", "sizes", "elements"),
    [
        (lambda n: torch.ones(n, 8).T.contiguous(), [1, 2, 3, 4], 2 * 8 * 100),
        (lambda n: (torch.ones(n - 4) * 2, torch.ones(n, n)), [4, 5, 6, 7, 8], 96 + 100 * 100),
        (lambda n: torch.ones(n * (n + 1) // 2), [3, 4, 9, 17], 5050),
        (lambda n: torch.ones(n, n, n), [2, 3, 4, 5, 6], 100**3),
        (lambda n: [one.clone() for one in torch.ones(n).chunk(3)], [7, 11, 15], 200),
        (lambda n: None, [1, 2, 3], 0),
    ],
    ids=["no copy at 1", "empty tensor", "triangle", "cube", "uneven chunks", "nothing"],
)
def test_what_differs_by_size_and_leaves_the_figures_exact(step, sizes, elements):
    growth = measure_scaling(step, sizes=sizes)
    assert (growth.predict("peak", 100), growth.notes) == (4 * elements, ())
    assert growth.predict("peak", sizes[0]) == growth.measurements[sizes[0]].peak


def test_a_note_of_a_smaller_size_is_kept():
    growth = measure_scaling(lambda n: n == 4 and torch.fft.fft(torch.ones(n)), sizes=TINY)
    assert "uncounted-flops" in [note.code for note in growth.notes]


def test_the_bytes_that_collectives_send():
    with simulate(world_size=4):
        growth = measure_scaling(
            lambda n: torch.distributed.all_reduce(torch.ones(n, 8, device="cuda")), sizes=[2, 3, 4]
        )
    assert growth.predict("communication", 1000) == 1000 * 8 * 4
    assert growth.is_exact("communication")
