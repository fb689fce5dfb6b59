"""Counts that others have published."""

import pytest
import torch

from pytest_torchmem import measure
from tests.support.models import GPT2Small, ViTB16, resnet50
from tests.support.sizes import F32


# From torchvision's weight metadata, whose "GFLOPS" are multiply-adds.
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("build", "parameters", "multiply_adds"),
    [(resnet50, 25_557_032, 4.089), (ViTB16, 86_567_656, 17.564)],
)
def test_torchvision(build, parameters, multiply_adds, grad):
    model, image = build().eval(), torch.randn(1, 3, 224, 224)
    with measure() as step, torch.set_grad_enabled(grad):
        model(image)
    assert step.weights == parameters * F32
    assert round(step.flops / 2 / 1e9, 3) == multiply_adds
    assert not step.uncounted


# From nanoGPT's transformer_sizing.ipynb.
@pytest.mark.sweep
def test_nanogpt():
    model, tokens = GPT2Small(), torch.arange(1024)
    with measure() as step:
        model(tokens).sum().backward()
    assert step.weights == step.gradients == 124_337_664 * F32
    assert step.flops_forward == 291_648_307_200
    assert step.flops == 874_944_921_600
