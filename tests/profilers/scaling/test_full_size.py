"""Predictions for 100 times the largest size, against a measurement at that size."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from pytest_torchmem import measure_scaling, simulate
from tests.profilers.scaling.predictions import TINY, assert_predicts, estimates_in


def encoder(device, dropout):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True, device=device)
    return model, lambda n: model(torch.randn(2, n, 16, device=device)).sum()


def llama(device, attention):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        attn_implementation=attention,
    )
    model = transformers.LlamaForCausalLM(config).to(device)

    def loss(n):
        tokens = torch.zeros(2, n, dtype=torch.long, device=device)
        return model(tokens, labels=tokens).loss

    return model, loss


def cnn(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)),
    ).to(device)
    return model, lambda n: model(torch.randn(1, 3, n, n, device=device)).sum()


BLOCKS = [32, 64, 96, 128]
IMAGES = [16, 20, 24, 28]
SWEEP = pytest.mark.sweep


def check(build, sizes, degree, *, is_exact=True):
    model, loss = build
    optimizer = torch.optim.AdamW(model.parameters())

    def step(n):
        optimizer.zero_grad()
        loss(n).backward()
        optimizer.step()

    growth = measure_scaling(step, model, optimizer, sizes=sizes)
    assert (growth.degree("activations"), growth.degree("flops")) == (degree, 2)
    assert (growth.is_exact("peak"), not estimates_in(growth)) == (is_exact, is_exact)
    assert all("multiples of 32" in note for note in estimates_in(growth))
    assert_predicts(growth, step, model, optimizer, n=100 * sizes[-1])


@pytest.mark.parametrize(
    ("build", "sizes", "degree"),
    [
        pytest.param(lambda: encoder("cpu", 0.0), TINY, 1, id="fused"),
        pytest.param(lambda: encoder("cpu", 0.1), TINY, 2, id="eager"),
        pytest.param(lambda: llama("cpu", "sdpa"), TINY, 1, id="fused llama", marks=SWEEP),
        pytest.param(lambda: llama("cpu", "eager"), TINY, 2, id="eager llama", marks=SWEEP),
        pytest.param(lambda: cnn("cpu"), IMAGES, 2, id="cnn", marks=SWEEP),
    ],
)
def test_on_the_cpu(build, sizes, degree):
    check(build(), sizes, degree)


@pytest.mark.parametrize(
    "gpu", ["simulated", pytest.param("virtual", marks=pytest.mark.cuda(virtual=True))]
)
@pytest.mark.parametrize(
    ("build", "sizes", "degree", "is_exact"),
    [
        # The kernel rounds what it saves up to 32 queries, so these sizes all save the same.
        pytest.param(lambda: encoder("cuda", 0.1), TINY, 1, False, id="fused within a block"),
        pytest.param(lambda: encoder("cuda", 0.1), BLOCKS, 1, True, id="fused", marks=SWEEP),
        pytest.param(lambda: llama("cuda", "sdpa"), BLOCKS, 1, True, id="fused llama", marks=SWEEP),
        pytest.param(lambda: llama("cuda", "eager"), TINY, 2, True, id="eager llama", marks=SWEEP),
        pytest.param(lambda: cnn("cuda"), IMAGES, 2, True, id="cnn"),
    ],
)
def test_on_a_gpu(gpu, build, sizes, degree, is_exact):
    with simulate() if gpu == "simulated" else nullcontext():
        check(build(), sizes, degree, is_exact=is_exact)
