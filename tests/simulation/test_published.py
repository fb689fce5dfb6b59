"""Predictions beside what others measured on an A100. Run with -rP to see the figures."""

from functools import partial

import pytest
import torch
from torch import nn

from pytest_torchmem import measure, measure_steps, simulate
from tests.support import gpts

GiB = 2**30
TANH_GELU = partial(nn.GELU, "tanh")
SPELLED_OUT = gpts.SpelledOutAttention, gpts.SpelledOutNorm, gpts.SpelledOutGelu


def assert_within(predicted, published, share):
    print(f"predicted {predicted / GiB:.4f} GiB, published {published:.4f} GiB")
    assert predicted / GiB == pytest.approx(published, rel=share)


# From S. Raschka, LLMs-from-scratch, ch05/10_llm-training-speed.
@pytest.mark.parametrize(
    ("parts", "dtype", "published"),
    [
        (SPELLED_OUT, "float32", 26.2422),
        pytest.param(SPELLED_OUT, "bfloat16", 13.7871, marks=pytest.mark.sweep),
        pytest.param(
            (gpts.SpelledOutAttention, nn.LayerNorm, TANH_GELU),
            "bfloat16",
            11.5645,
            marks=pytest.mark.sweep,
        ),
        ((gpts.FusedAttention, nn.LayerNorm, TANH_GELU), "bfloat16", 5.9004),
    ],
    ids=["fp32", "bf16", "torch's layers", "flash attention"],
)
def test_raschkas_reserved_memory(parts, dtype, published):
    with simulate("a100-80gb"):
        model = gpts.GPT(*parts).to("cuda").to(getattr(torch, dtype))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids, targets = (torch.randint(50257, (8, 1024), device="cuda") for _ in range(2))

        def step():
            optimizer.zero_grad()
            gpts.loss_of(model, ids, targets).backward()
            optimizer.step()

        result = measure_steps(step, warmup=2, steps=1)
    assert_within(result.reserved, published, 0.01)


# From E. Rees, "Transformer Memory Arithmetic". His gradients are alive throughout.
def test_reess_peak():
    with simulate("a100-40gb"):
        norm = partial(nn.LayerNorm, bias=False)
        model = gpts.GPT(gpts.BufferMaskedAttention, norm, nn.GELU, 50304, dropout=0.0, bias=False)
        model.tokens.weight = model.head.weight
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids, targets = (torch.randint(50304, (12, 1024), device="cuda") for _ in range(2))

        def step():
            with torch.autocast("cuda"):
                loss = gpts.loss_of(model, ids, targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

        result = measure_steps(step, ids, targets, steps=1)
        between_steps = torch.cuda.memory_allocated()
    assert_within(between_steps, 2_064_403_456 / GiB, 0.01)
    assert_within(result.activations, 17.673, 0.01)
    assert_within(result.peak + result.workspace, 21.898, 0.02)


def test_reess_allocator_trace():
    trace = []
    with simulate("a100-40gb"), measure() as step:
        x = torch.randn(2, 2, device="cuda", requires_grad=True)
        trace.append(torch.cuda.memory_allocated())
        square = torch.mm(x, x)
        trace.append(torch.cuda.memory_allocated())
        gradient = torch.ones_like(square)
        trace.append(torch.cuda.memory_allocated())
        square.backward(gradient)
        trace.append(torch.cuda.memory_allocated())
        most = torch.cuda.max_memory_allocated()
    assert trace == [512, 8_520_704, 8_521_216, 17_041_408]
    assert step.peak + step.workspace == most
