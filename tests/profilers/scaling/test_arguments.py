import numpy as np
import pytest
import torch
from torch import nn

from pytest_torchmem import measure, measure_scaling


@pytest.fixture(scope="module")
def growth():
    return measure_scaling(torch.ones, sizes=[1, 2, 3])


@pytest.mark.parametrize(
    "sizes",
    [
        [6, 2, 4],
        {6, 2, 4},
        range(2, 7, 2),
        (2 * k for k in (1, 2, 3)),
        np.array([2, 4, 6], dtype=np.int32),
        np.linspace(2, 6, 3),
        torch.tensor([2, 4, 6]),
    ],
    ids=lambda sizes: type(sizes).__name__,
)
def test_sizes_of_any_kind_run_as_ints_from_the_smallest(sizes):
    calls = []
    growth = measure_scaling(lambda n: calls.append(n) or torch.ones(n), sizes=sizes, name="ones")
    assert calls == [2, 2, 2, 4, 4, 6, 6]
    assert {type(n) for n in calls} == {int}
    assert {n: one.peak for n, one in growth.measurements.items()} == {2: 8, 4: 16, 6: 24}
    assert repr(growth) == "<Scaling 'ones': peak grows as n^1, n=2 to 6>"


@pytest.mark.parametrize(
    ("sizes", "kind", "message"),
    [
        ([], ValueError, "at least 3 sizes, and got 0"),
        ([8, 16], ValueError, "at least 3 sizes, and got 2"),
        ([8, 16, 32, 16], ValueError, "16 is repeated"),
        ([0, 1, 2], ValueError, "whole number, 1 or more, not 0"),
        ([-1, 1, 2], ValueError, "not -1"),
        ([1.5, 2, 3], ValueError, "not 1.5"),
        ([True, 2, 3], ValueError, "not True"),
        ([(8, 8), (16, 16), (32, 32)], ValueError, r"not \(8, 8\)"),
        (16, TypeError, "several whole numbers"),
        ("123", TypeError, "several whole numbers"),
    ],
)
def test_bad_sizes_are_refused_before_anything_runs(sizes, kind, message):
    with pytest.raises(kind, match=message):
        measure_scaling(pytest.fail, sizes=sizes)


def test_the_step_must_be_a_function():
    with pytest.raises(TypeError, match="at a size n, not this Linear"):
        measure_scaling(nn.Linear(1, 1), sizes=[1, 2, 3])


@pytest.mark.parametrize(
    ("figure", "message"),
    [
        ("activation", "Did you mean 'activations'"),
        ("activations", "has no activations. It needs a backward pass"),
        ("workspace", "cannot predict workspace"),
        ("reserved", "cannot predict reserved"),
        ("rss", "cannot predict rss"),
        ("leak", "only measure_steps"),
    ],
)
def test_a_figure_without_a_curve(growth, figure, message):
    for ask in (growth.degree, growth.is_exact, lambda figure: growth.predict(figure, 8)):
        with pytest.raises(ValueError, match=message):
            ask(figure)


@pytest.mark.parametrize("n", [0, -8, 2.5, "8", None, True, float("inf"), float("nan")])
def test_a_bad_n(growth, n):
    with pytest.raises(ValueError, match="n must be a whole number"):
        growth.predict("peak", n)


def test_a_large_n_does_not_overflow(growth):
    assert growth.predict("peak", np.int32(2**30)) == 2**32
    assert growth.predict("peak", 1e6) == 4_000_000


def test_an_error_in_the_step_is_the_callers_and_leaves_nothing_running():
    with pytest.raises(ZeroDivisionError):
        measure_scaling(lambda n: 1 / (n - 2), sizes=[1, 2, 3])
    with measure() as step:
        torch.ones(8)
    assert step.peak == 32
