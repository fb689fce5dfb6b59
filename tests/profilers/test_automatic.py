"""A block that did not ask to be measured runs as it would alone."""

import gc

import pytest
import torch

from pytest_torchmem import measure
from pytest_torchmem.profilers.automatic import measure_automatically
from tests.support.sizes import F32


def test_a_block_with_a_tensor_is_measured():
    with measure_automatically() as watched:
        torch.ones(100)
        assert gc.isenabled()
    assert (watched.measurement.peak, watched.reason) == (100 * F32, None)


def test_a_block_without_one_is_not():
    with measure_automatically() as watched:
        sum(range(10))
    assert (watched.measurement, watched.reason) == (None, None)


def test_its_exception_comes_through():
    with pytest.raises(KeyError), measure_automatically():
        raise KeyError


@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
@pytest.mark.parametrize(
    "profiler",
    [
        torch.profiler.profile,
        torch.autograd.profiler.profile,
        lambda: torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=9)
        ),
    ],
)
def test_its_own_profiler_gets_all_its_events(profiler):
    with measure_automatically() as watched, torch.profiler.record_function("around"):
        torch.zeros(3)
        with profiler() as theirs:
            getattr(theirs, "step", int)()
            torch.ones(3)
        with measure() as afterwards:
            torch.ones(5)
    assert {"aten::ones", "aten::zeros"} & {e.key for e in theirs.key_averages()} == {"aten::ones"}
    assert (watched.measurement, watched.reason) == (None, "it runs a profiler of its own.")
    assert afterwards.peak == 5 * F32


def test_a_profiler_around_it():
    with torch.profiler.profile(), measure_automatically() as watched:
        torch.ones(3)
    assert watched.measurement is None
    assert "one profiler" in watched.reason


def test_a_function_that_was_plain_python_so_far_still_counts_and_its_caller_is_named():
    def doubled(value):
        return value + value

    def squared(tensor):
        return tensor * tensor

    data = torch.ones(100)
    with measure_automatically():
        for number in range(50):
            doubled(number)
            squared(data)
    with measure_automatically() as watched:
        kept = [doubled(data), squared(data)]
    assert watched.measurement.peak == len(kept) * data.nbytes
    assert {source.text for source in watched.measurement.sources["peak"]} == {
        "kept = [doubled(data), squared(data)]",
        "return tensor * tensor",
    }
