import math

import pytest

from pytest_torchmem.checks.budgets import Budget
from pytest_torchmem.curves import Curve, Polynomial
from pytest_torchmem.reports.curve_chart import CurveChart


def curve(*coefficients, sizes=(4, 8, 16)):
    polynomial = Polynomial(coefficients)
    measured = tuple((n, max(0, polynomial.at(n))) for n in sizes)
    return Curve(measured, len(coefficients) - 1, (polynomial,), True, ())


def test_both_axes_are_logarithmic_and_reach_the_budgets_size():
    budgets = [Budget("peak", 2**12, False, at=1024), Budget("flops", 1, False, at=10**6)]
    chart = CurveChart("peak", curve(0, 0, 1), budgets)
    # From 2**2 to 2**10 across, and from 2**4 to 2**20 upward.
    height = chart.bottom - chart.top
    assert [point.x for point in chart.measured] == [0, 100 / 8, 200 / 8]
    rises = [chart.bottom - point.y for point in chart.measured]
    assert rises == pytest.approx([0, height * 2 / 16, height * 4 / 16], abs=0.1)
    assert chart.end == (1024, 1024**2, 100, chart.top)
    assert chart.budgets == [(1024, 2**12, 100, chart.top + height / 2)]
    assert [text for _, text in chart.ticks] == ["16 B", "256 B", "4.0 KiB", "64.0 KiB", "1.0 MiB"]


def test_without_a_budget_it_predicts_a_hundred_times_the_largest_size():
    chart = CurveChart("flops", curve(0, 3), [])
    assert (chart.end.n, chart.end.amount) == (1600, 3 * 1600)
    assert chart.measured[-1].x == pytest.approx(100 * math.log(16 / 4, 1600 / 4), abs=0.01)


@pytest.mark.parametrize("coefficients", [(0,), (64,), (-8, 1), (0, 0, 0, 10**9)])
@pytest.mark.parametrize(("limit", "at"), [(0, 1), (64, 8), (2**50, 10**9)])
def test_zeros_constants_and_far_budgets_stay_inside_the_plot(coefficients, limit, at):
    chart = CurveChart("peak", curve(*coefficients), [Budget("peak", limit, False, at)])
    for point in (*chart.measured, *chart.budgets, chart.start, chart.end):
        assert 0 <= point.x <= 100
        assert chart.top <= point.y <= chart.bottom
