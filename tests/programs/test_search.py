"""The numbers that `torchmem fit` tries, for programs whose need is a formula."""

from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_torchmem.programs.allocator.trace import Trace, interpolation
from pytest_torchmem.programs.search import Search, SearchEnd
from pytest_torchmem.programs.verdict import Growth

AVAILABLE = 24 * 2**30


def search(need, *, activations=None, fails=lambda n: False):
    """Without the help of replays, as for a program whose runs are never alike."""
    searching, tried = Search(), []
    while isinstance(number := searching.next(), int):
        assert number not in tried
        tried.append(number)
        if fails(number):
            searching.failed.append(number)
        else:
            size = (activations or need)(number)
            searching.verdicts[number] = SimpleNamespace(
                fits=need(number) <= AVAILABLE,
                needed=need(number),
                available=AVAILABLE,
                growth=Growth(size, size, None),
            )
    return number, searching, tried


@given(st.integers(0, AVAILABLE // 2), st.integers(2**20, AVAILABLE // 2))
def test_a_line_takes_at_most_eight_runs(fixed, each):
    end, found, tried = search(lambda n: fixed + each * n)
    assert (end, found.fitting) == (SearchEnd.FOUND, (AVAILABLE - fixed) // each)
    assert len(tried) <= 8


@given(st.integers(1, 2**30), st.integers(1, 2**30))
def test_a_peak_in_the_optimizer_hides_no_growth(each, in_optimizer):
    def activations(n):
        return AVAILABLE // 2 + each * n

    def need(n):
        return max(activations(n), AVAILABLE - in_optimizer)

    end, found, _ = search(need, activations=activations)
    assert (end, found.fitting) == (SearchEnd.FOUND, AVAILABLE // 2 // each)


@given(st.integers(1, 2**24), st.integers(1, 3), st.integers(0, 2**30), st.integers(1, 64))
def test_any_curve_ends_at_a_number_that_fits_before_one_that_does_not(each, power, noise, block):
    def need(n):
        return each * (-(-n // block) * block) ** power + n * 2654435761 % (noise + 1)

    end, found, tried = search(need)
    if need(1) > AVAILABLE:
        assert (end, tried) == (SearchEnd.NOTHING_FITS, [1])
    else:
        assert end is SearchEnd.FOUND
        assert need(found.fitting) <= AVAILABLE < need(found.fitting + 1)
        assert {found.fitting, found.fitting + 1} <= set(tried)


@pytest.mark.parametrize("samples", [1, 100])
def test_memory_that_stops_growing_is_no_answer(samples):
    end, found, tried = search(lambda n: 2**20 * min(n, samples))
    assert (end, len(tried) <= 8) == (SearchEnd.NO_GROWTH, True)
    assert found.flat_from == min(n for n in tried if n >= samples)


def test_failures_away_from_the_answer_do_not_hide_it():
    end, found, _ = search(lambda n: 2**20 * n**2, fails=lambda n: n == 1 or n > 400)
    assert (end, found.fitting) == (SearchEnd.FOUND, int((AVAILABLE / 2**20) ** 0.5))


def test_a_failure_before_the_gpu_is_full_is_the_programs():
    end, found, tried = search(lambda n: 2**20 * n, fails=lambda n: n > 100)
    assert (end, len(tried) <= 8) == (SearchEnd.PROGRAM_FAILED, True)
    assert found.fitting <= 100 < found.failing


def trace(*sizes):
    return Trace(array("q", [0] * len(sizes)), array("q", sizes))


def test_each_size_follows_its_own_polynomial():
    traces = {n: trace(5, 3 * n + 1, 2 * n * n) for n in (2, 8, 9)} | {1: trace(5)}
    assert interpolation(traces, 9)(1000) == trace(5, 3001, 2_000_000)


def test_nothing_is_predicted_from_runs_that_are_unlike_or_the_same():
    assert interpolation({1: trace(5), 8: trace(5, 8)}, 8) is None
    assert interpolation({1: trace(5), 8: trace(5)}, 8) is None
