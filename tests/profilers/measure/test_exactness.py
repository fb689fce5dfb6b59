"""The peak is the allocator's, and the same on every machine."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pytest_torchmem import measure
from tests.support.allocator import allocator_peak
from tests.support.workloads import WORKLOADS, feed_forward, training


def measured_peak(build, **options):
    torch.manual_seed(0)
    step, tracked = build()
    with measure(tracked, **options) as result:
        step()
    return result.peak + result.workspace


@pytest.mark.parametrize("flops", [True, False])
@pytest.mark.parametrize("build", WORKLOADS)
def test_peak_and_workspace_are_the_allocators_peak(build, flops):
    assert measured_peak(build, flops=flops) == allocator_peak(build)


def test_under_autocast():
    def loss(model, batch):
        with torch.autocast("cpu"):
            return model(batch).sum()

    def build():
        return training(feed_forward(), torch.randn(64, 96), loss=loss, warm=True)

    assert measured_peak(build) == allocator_peak(build)


def test_across_many_restarts_of_the_profiler():
    def build():
        def step():
            kept = []
            for index in range(3000):
                kept.append(torch.ones(index % 97 + 1).exp())
                if index % 3 == 0:
                    del kept[len(kept) // 2]

        return step, ()

    assert measured_peak(build) == allocator_peak(build)


OPERATORS = {
    "matmul": lambda x, w: x @ w,
    "linear": lambda x, w: functional.linear(x, w, w[0]),
    "gelu": lambda x, w: functional.gelu(x),
    "in place": lambda x, w: (x * 2).relu_(),
    "softmax": lambda x, w: x.softmax(0),
    "logsumexp": lambda x, w: x - x.logsumexp(1, keepdim=True),
    "layer norm": lambda x, w: functional.layer_norm(x, x.shape[1:], w[0]),
    "dropout": lambda x, w: functional.dropout(x),
    "cat": lambda x, w: torch.cat([x, x]),
    "slice": lambda x, w: x[: len(x) // 2 + 1],
    "index": lambda x, w: x[torch.arange(0, len(x), 2)],
    "gather": lambda x, w: x.gather(1, x.argsort(1)),
    "max": lambda x, w: x + x.max(0).values,
    "cast": lambda x, w: x.double().cumsum(0).float(),
    "convolution": lambda x, w: functional.conv1d(x[..., None], w[..., None])[..., 0],
    "attention": lambda x, w: functional.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
    "checkpoint": lambda x, w: checkpoint(lambda y: (y @ w).tanh() @ w, x, use_reentrant=False),
    "detach": lambda x, w: x.detach() + w[0],
}


@settings(max_examples=80)
@given(
    chain=st.lists(st.sampled_from(sorted(OPERATORS)), min_size=1, max_size=7),
    rows=st.integers(1, 70),
    width=st.integers(1, 70),
    backward=st.booleans(),
)
def test_random_chains_of_operators(chain, rows, width, backward):
    def build():
        data = torch.randn(rows, width, requires_grad=True)
        weight = torch.randn(width, width, requires_grad=True)

        def step():
            x = data
            for name in chain:
                x = OPERATORS[name](x, weight)
            if backward:
                x.sum().backward()

        return step, (data, weight)

    assert measured_peak(build) == allocator_peak(build)


def test_figures_do_not_depend_on_threads_or_instruction_set(pytestconfig):
    runs = [
        subprocess.run(
            [sys.executable, "-m", "tests.support.workloads"],
            cwd=pytestconfig.rootpath,
            env={**os.environ, "OMP_WAIT_POLICY": "PASSIVE", **limits},
            stdout=subprocess.PIPE,
            check=True,
        )
        for limits in ({}, {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"})
    ]
    native, avx2 = (json.loads(run.stdout) for run in runs)
    for build in WORKLOADS:
        results = native[build.__name__] + avx2[build.__name__]
        assert results == [results[0]] * 6, build.__name__
