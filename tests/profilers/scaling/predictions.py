"""Compares a prediction with a measurement at that size."""

import pytest

from pytest_torchmem import measure_steps
from pytest_torchmem.curves import why_no_curve
from pytest_torchmem.measurement import figures_of

TINY = [4, 8, 12, 16]


def estimates_in(growth):
    return [note for note in growth.notes if note.code == "estimated-growth"]


def assert_predicts(growth, step, *tracked, n, rel=0.01):
    """To the byte where it says that it is exact."""
    measured = figures_of(measure_steps(lambda: step(n), *tracked, steps=1))
    for figure, amount in measured.items():
        if not why_no_curve(figure):
            expected = amount if growth.is_exact(figure) else pytest.approx(amount, rel=rel)
            assert growth.predict(figure, n) == expected, figure
