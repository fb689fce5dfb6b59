"""A profiler that starts on another thread, or inside a backward pass."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytest_torchmem import MeasurementError, measure
from pytest_torchmem.profilers.automatic import measure_automatically

pytestmark = pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
IS_REFUSED = torch.__version__ < "2.10"
needs_replaceable_trace = pytest.mark.skipif(IS_REFUSED, reason="torch refuses the second profiler")


def additions_seen(meanwhile=lambda: None):
    with torch.profiler.profile() as profiler:
        torch.ones(8) + 1
        meanwhile()
    return [event.name for event in profiler.events()].count("aten::add")


@pytest.fixture(autouse=True)
def _the_next_test_is_unaffected():
    before = dict(vars(torch.autograd.profiler))
    yield
    assert vars(torch.autograd.profiler) == before
    assert additions_seen() == 1
    square = torch.ones(8, 8)
    with measure() as step:
        square @ square
    assert (step.peak, step.flops, step.notes) == (square.nbytes, 2 * 8**3, ())


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as opened:
        yield opened


@needs_replaceable_trace
def test_on_a_thread_it_ends_a_measurement_with_an_error(pool):
    with pytest.raises(MeasurementError, match="another thread ran a profiler"), measure():
        seen = pool.submit(additions_seen).result()
    assert seen == 1


@needs_replaceable_trace
def test_on_a_thread_it_leaves_a_whole_test_unmeasured(pool):
    with measure_automatically() as result:
        assert pool.submit(additions_seen).result() == 1
    assert (result.measurement, "ran a profiler" in result.reason) == (None, True)


@needs_replaceable_trace
def test_on_a_thread_it_may_outlast_the_block(pool):
    both = threading.Barrier(2)
    with measure_automatically() as result:
        seen = pool.submit(additions_seen, lambda: (both.wait(), both.wait()))
        both.wait()
    with pytest.raises(MeasurementError, match="one profiler"), measure():
        pass
    both.wait()
    assert (seen.result(), result.measurement) == (1, None)


@pytest.mark.skipif(not IS_REFUSED, reason="only an older torch refuses the second profiler")
def test_torchs_refusal_on_a_thread_leaves_the_measurement_whole(pool):
    with measure() as step:
        torch.ones(8)
        assert "Kineto" in str(pool.submit(additions_seen).exception())
    assert step.peak == 8 * 4


def backward_with_profiling_hooks(seen, through=lambda function, x: function(x)):
    def chain(x):
        for _ in range(2):
            x = x.exp()
            if x.requires_grad:
                x.register_hook(lambda gradient: seen.append(additions_seen()))
        return x

    through(chain, torch.ones(8, requires_grad=True)).sum().backward()


def test_in_hooks_it_leaves_a_whole_test_unmeasured():
    seen = []
    with measure_automatically() as result:
        backward_with_profiling_hooks(seen)
        seen.append(additions_seen())
    assert (seen, result.reason) == ([1, 1, 1], "it runs a profiler of its own.")


def test_in_hooks_and_nowhere_after_them():
    with measure_automatically() as result:
        backward_with_profiling_hooks([])
    assert result.measurement is None


def test_in_a_hook_it_is_refused_by_a_measurement():
    with pytest.raises(MeasurementError, match="one profiler"), measure():
        backward_with_profiling_hooks([])


def test_in_a_nested_backward_pass_it_is_always_refused():
    with pytest.raises(MeasurementError, match="one profiler"), measure_automatically():
        backward_with_profiling_hooks([], lambda *call: checkpoint(*call, use_reentrant=True))
