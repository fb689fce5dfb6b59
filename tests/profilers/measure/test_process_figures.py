"""``rss`` and ``gpu_process``: memory that need not be a tensor."""

from types import SimpleNamespace

import numpy
import pynvml
import pytest

from pytest_torchmem import measure
from pytest_torchmem.measurement import MeasureOptions
from pytest_torchmem.profilers.measure import measure_steps_with, measure_with
from tests.support.nvml import Driver, without_driver
from tests.support.sizes import MiB

ARRAY = 64 * MiB
AS_UNDER_A_BUDGET = MeasureOptions(precise_rss=True)


def test_an_array_counts_even_if_the_block_releases_it():
    with measure_with(AS_UNDER_A_BUDGET, (), None, flops=True) as step:
        array = numpy.ones(ARRAY // 8)
        del array
    assert (step.rss, step.peak) == (pytest.approx(ARRAY, abs=4 * MiB), 0)


def test_a_steady_step_has_its_own_growth_only():
    history = []

    def step():
        history.append(numpy.ones(ARRAY // 8))

    result = measure_steps_with(AS_UNDER_A_BUDGET, step, [], None, warmup=1, steps=3, flops=True)
    assert result.rss == pytest.approx(ARRAY, abs=4 * MiB)


@pytest.mark.parametrize(("tells_processes", "expected"), [(True, 120), (False, None)])
def test_gpu_process_is_this_process_on_all_gpus(monkeypatch, tells_processes, expected):
    driver = Driver(monkeypatch, tells_processes=tells_processes)
    with measure() as step:
        driver.own[:], driver.others[0] = [100, 20], 9000
    assert (step.gpu_process, driver.sessions) == (expected, 0)


def test_without_a_driver_it_does_not_apply(monkeypatch):
    without_driver(monkeypatch)
    with measure() as step:
        pass
    assert step.gpu_process is None


@pytest.mark.parametrize("listed", [[], [SimpleNamespace(pid=-1, usedGpuMemory=500)]])
def test_growth_is_unknown_where_the_driver_does_not_list_this_process(monkeypatch, listed):
    driver = Driver(monkeypatch)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda gpu: listed)
    with measure() as step:
        driver.own[0] = 4096 * MiB
    assert step.gpu_process is None


def test_a_process_that_is_listed_from_its_first_allocation_on(monkeypatch):
    driver = Driver(monkeypatch)
    ask = driver.nvmlDeviceGetComputeRunningProcesses
    monkeypatch.setattr(pynvml, ask.__name__, lambda gpu: ask(gpu) if driver.own[gpu] else [])
    with measure() as step:
        driver.own[0] = 100
    assert step.gpu_process == 100


@pytest.mark.parametrize("query", ["HandleByIndex", "MemoryInfo", "ComputeRunningProcesses"])
def test_an_unreadable_gpu_does_not_hide_the_others(monkeypatch, query):
    driver = Driver(monkeypatch)
    ask = getattr(driver, f"nvmlDeviceGet{query}")

    def lose_the_first(gpu):
        if gpu == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return ask(gpu)

    monkeypatch.setattr(pynvml, ask.__name__, lose_the_first)
    with measure() as step:
        driver.own[1] = 20
    assert step.gpu_process == 20
