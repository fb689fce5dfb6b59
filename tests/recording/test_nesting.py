"""One recording inside another."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from pytest_torchmem import MeasurementError, measure, measure_steps, register_flops
from pytest_torchmem.figures import IN_BASELINES
from pytest_torchmem.measurement import figures_of
from pytest_torchmem.profilers.register_flops import temporary_rule_for
from tests.support.sizes import F32
from tests.support.workloads import transformer


def essence(measurement):
    return figures_of(measurement, IN_BASELINES), measurement.layers, measurement.notes


def test_both_see_what_each_would_alone():
    step, tracked = transformer()
    with measure(tracked) as alone:
        step()
    step, tracked = transformer()
    before = sys.gettrace()
    with measure(tracked) as outer, measure(tracked) as inner:
        step()
    assert essence(outer) == essence(inner) == essence(alone)
    assert sys.gettrace() is before


def test_the_outer_one_goes_on_with_its_layers_and_lines():
    class Inspects(nn.Module):
        def forward(self, x):
            self.inner = measure_steps(lambda: x @ x, warmup=0, steps=2)
            return x.repeat(100, 1)

    model = nn.Sequential(Inspects())
    with measure() as outer:
        model(torch.ones(4, 4))
    assert (model[0].inner.flops, outer.layers["0"].flops) == (2 * 4**3, 2 * 2 * 4**3)
    assert outer.sources["peak"][0].text == "return x.repeat(100, 1)"


def test_only_the_inner_one_counts_flops():
    with measure(flops=False) as outer, measure() as inner:
        torch.ones(2, 3) @ torch.ones(3, 4)
    assert (outer.flops, inner.flops, outer.peak) == (None, 2 * 2 * 3 * 4, (6 + 12 + 8) * F32)


def test_a_failure_of_the_inner_one_spares_the_outer():
    with temporary_rule_for(torch.cumsum), measure(flops=False) as outer:
        register_flops(torch.cumsum)(lambda *shapes: "many")
        with pytest.raises(MeasurementError, match="FLOP rule"), measure():
            torch.ones(2).cumsum(0)
        torch.ones(100)
    assert outer.peak == 100 * F32


def test_inside_a_backward_pass_it_is_refused():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda gradient: measure().__enter__())
    with pytest.raises(MeasurementError, match="inside a backward pass"), measure():
        x.backward()


def test_on_a_second_thread_it_is_refused():
    with ThreadPoolExecutor(1) as pool, measure():
        error = pool.submit(measure_steps, int).exception()
    assert "another thread" in str(error)
