"""Peaks that real GPUs gave, which the virtual one must give to the byte.

The figures and the sizes are from Liger-Kernel's benchmark/data/all_benchmark_data.csv
(github.com/linkedin/Liger-Kernel), in mode "full". Each is max_memory_allocated() over a step
that finds the gradients of the step before. Some of those benchmarks also hold the parameters of
a second module, which they compare with the first; here that is `rival`.
"""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_torchmem.virtual_gpu.settings import ENVIRONMENT_VARIABLE, VirtualGpuSettings

pytestmark = pytest.mark.cuda


def cross_entropy():
    logits, target = torch.randn(16384, 32768, requires_grad=True), torch.randint(32768, [16384])
    while True:
        yield F.cross_entropy(logits, target).backward()


def linear_cross_entropy():
    head, _rival = (nn.Linear(4096, 128256, bias=False, dtype=torch.bfloat16) for _ in range(2))
    x = torch.randn(8192, 4096, dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(128256, [8192])
    while True:
        yield F.cross_entropy(head(x), target).backward()


def steps_of(function, *shape, dtype=None):
    x, gradient = (torch.randn(shape, dtype=dtype) for _ in range(2))
    x.requires_grad_()
    while True:
        yield function(x).backward(gradient, retain_graph=True)


def rms_norm():
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    norm, _rival = LlamaRMSNorm(16384), LlamaRMSNorm(16384)
    yield from steps_of(norm, 2048, 16384, dtype=torch.bfloat16)


def group_norm():
    norm, _rival = nn.GroupNorm(512, 2048), nn.GroupNorm(512, 2048)
    yield from steps_of(norm, 128, 2048, 512)


def sparsemax():
    def onto_the_simplex(x):
        descending, _indices = torch.sort(x, descending=True)
        sums = torch.cumsum(descending, 1)
        counts = torch.arange(1.0, x.size(1) + 1)
        limits = counts * descending + 1
        support = limits > sums
        size = support.sum(1, keepdim=True).clamp(min=1)
        total = (descending * support).sum(1, keepdim=True)
        tau = (total - 1) / size
        return torch.clamp(x - tau, min=0)

    return steps_of(onto_the_simplex, 2048, 32768)


def swiglu_in_triton():
    with torch.device("cpu"):  # Importing it makes tensors.
        from liger_kernel.transformers.swiglu import LigerSwiGLUMLP
        from transformers import LlamaConfig

    mlp = LigerSwiGLUMLP(LlamaConfig()).bfloat16()
    x = torch.randn(4, 4096, 4096, dtype=torch.bfloat16, requires_grad=True)
    while True:
        yield mlp(x).backward(torch.randn_like(x), retain_graph=True)


PUBLISHED = {
    "a100-80gb": {
        cross_entropy: 10_737_550_336,
        linear_cross_entropy: 9_607_382_016,
        rms_norm: 1_342_382_080,
        swiglu_in_triton: 2_669_936_640,
    },
    "b200": {group_norm: 2_688_614_400},
    "rtx-3090": {sparsemax: 2_952_790_528},
}


def peak_of(workload):
    with torch.device("cuda"):
        steps = workload()
        next(steps)
        torch.cuda.reset_peak_memory_stats()
        next(steps)
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("workload", PUBLISHED["a100-80gb"])
def test_on_an_a100(workload):
    before = torch.cuda.memory_allocated()
    assert peak_of(workload) - before == PUBLISHED["a100-80gb"][workload]


@pytest.mark.parametrize("gpu", [pytest.param("b200", marks=pytest.mark.sweep), "rtx-3090"])
def test_on_another_gpu(gpu, pytester, monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, VirtualGpuSettings.parse(gpu).to_json())
    printed = pytester.run(sys.executable, __file__, gpu).stdout.lines
    assert list(map(int, printed)) == list(PUBLISHED[gpu].values())


if __name__ == "__main__":
    for workload in PUBLISHED[sys.argv[1]]:
        print(peak_of(workload))
