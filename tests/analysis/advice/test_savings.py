"""Follows each kind of advice, measures again, and compares. Advice that was followed is gone."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from pytest_torchmem import measure, simulate
from pytest_torchmem.text.units import FLOPS
from tests.support.advised import (
    advice_of,
    assert_saves,
    checkpointed,
    cnn,
    encoder,
    gpt,
    gpt2,
    infer,
    llama,
    lora,
    train,
)

sweep = partial(pytest.param, marks=pytest.mark.sweep)
eager_gpt = partial(gpt, fused=False)


def follow(code, before, after):
    assert advice_of(after, code) is None
    return assert_saves(code, before, after)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (cnn, {}, "blocks.0-3 (Residual) through"),
        (llama, {}, "model.layers.0-2 (LlamaDecoderLayer) with `model.gradient_checkpointing_"),
        sweep(encoder, {"passes": 2}, "blocks.layers.0-2 (TransformerEncoderLayer)"),
        sweep(gpt, {"autocast": True}, "blocks.0-2 (Block)"),
        sweep(gpt2, {"holds_outputs": True}, "transformer.h.0-2 (GPT2Block)"),
    ],
)
def test_checkpoint(model, options, words):
    before, after = train(model(), **options), train(checkpointed(model()), **options)
    text = follow("checkpoint", before, after)
    assert words in text
    assert FLOPS.format(after.flops - before.flops) in text


def test_checkpoint_of_a_flat_sequential():
    model = nn.Sequential(*(one for _ in range(8) for one in (nn.Linear(32, 32), nn.GELU())))
    data = torch.ones(1024, 32)
    with measure(model) as before:
        model(data).sum().backward()
    model.zero_grad()
    with measure(model) as after:
        checkpoint_sequential(model, 4, data, use_reentrant=False).sum().backward()
    assert "checkpoint_sequential(layers, 4, x" in assert_saves("checkpoint", before, after)


@pytest.mark.parametrize(
    "model", [cnn, partial(gpt, depth=1), sweep(llama), sweep(encoder), sweep(lora)]
)
def test_release(model):
    text = follow("release", train(model(), holds_outputs=True), train(model()))
    assert "advised.py:" in text
    assert "`del outputs`" in text


@pytest.mark.parametrize(
    ("model", "optimizer", "remedy"),
    [
        (gpt, torch.optim.AdamW, {"fused": True}),
        (cnn, torch.optim.RMSprop, {"foreach": False}),
        *(
            sweep(model, getattr(torch.optim, name), {"foreach": False})
            for model in (gpt, cnn)
            for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
        ),
    ],
)
def test_optimizer_temporaries(model, optimizer, remedy):
    small = partial(train, batch=1, length=8)
    before = small(model(), optimizer=partial(optimizer, foreach=True))
    after = small(model(), optimizer=partial(optimizer, **remedy))
    ((name, value),) = remedy.items()
    assert f"`{name}={value}`" in follow("optimizer-temporaries", before, after)


@pytest.mark.parametrize(
    ("model", "zero", "words"),
    [
        (partial(encoder, depth=2), "between", "Call `zero_grad()` before that line"),
        (cnn, "in place", "without `set_to_none=False`"),
        sweep(llama, "between", "advised.py:"),
        sweep(gpt, "after, in place", "without `set_to_none=False`"),
    ],
)
def test_stale_gradients(model, zero, words):
    before, after = train(model(), zero=zero, length=64), train(model(), length=64)
    assert words in follow("stale-gradients", before, after)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (partial(cnn, depth=1), {}),
        (llama, {}),
        (lambda: encoder().eval(), {}),
        sweep(partial(encoder, dropout=0.1), {}),
        sweep(gpt2, {"autocast": True}),
        sweep(lora, {"autocast": True}),
    ],
)
def test_no_grad(model, options):
    before, after = infer(model(), **options), infer(model(), gradients=False, **options)
    assert "advised.py:" in follow("no-grad", before, after)


def test_no_grad_for_a_teacher_beside_a_student():
    teacher, student, data = cnn(), cnn(depth=1), torch.ones(2, 3, 16, 16)
    steps = []
    for gradients in (True, False):
        student.zero_grad()
        with measure(student, teacher) as step:
            with torch.set_grad_enabled(gradients):
                target = teacher(data)
            (student(data) - target.detach()).square().mean().backward()
        steps.append(step)
    follow("no-grad", *steps)


@pytest.mark.parametrize(
    ("model", "run", "words"),
    [
        (gpt, train, "blocks.0-2.attention (Attention)"),
        (gpt2, infer, 'attn_implementation="sdpa"'),
        sweep(llama, train, "model.layers.0-2.self_attn (LlamaAttention)"),
        sweep(llama, partial(train, autocast=True), "128 by 128"),
        sweep(lora, partial(train, length=64), "64 by 64"),
        sweep(gpt, partial(infer, gradients=False, length=512), "512 by 512"),
        sweep(lambda **fused: checkpointed(gpt2(**fused)), partial(train, length=256), "sdpa"),
    ],
)
def test_fused_attention(model, run, words):
    assert words in follow("fused-attention", run(model(fused=False)), run(model(fused=True)))


def test_the_cpus_fused_attention_takes_no_dropout():
    text = follow("fused-attention", infer(gpt(dropout=0.1)), infer(gpt()))
    assert "math kernel. Set attention's dropout to 0" in text


def test_fused_attention_in_torchs_own_layer():
    layer, data = nn.MultiheadAttention(64, 4, batch_first=True), torch.ones(2, 256, 64)
    steps = []
    for need_weights in (True, False):
        layer.zero_grad()
        with measure(layer) as step:
            layer(data, data, data, need_weights=need_weights)[0].sum().backward()
        steps.append(step)
    assert "`need_weights=False`" in follow("fused-attention", *steps)


def follow_each_kind_on_a_gpu():
    run, small = partial(train, device="cuda", length=64), {"batch": 1, "length": 8}
    faulty = run(eager_gpt(), holds_outputs=True, zero="in place")
    changes = {
        "checkpoint": lambda: run(checkpointed(eager_gpt()), **faults),
        "fused-attention": lambda: run(gpt(), **faults),
        "release": lambda: run(eager_gpt(), zero="in place"),
        "stale-gradients": lambda: run(eager_gpt(), holds_outputs=True),
    }
    faults = {"holds_outputs": True, "zero": "in place"}
    for code, changed in changes.items():
        follow(code, faulty, changed())
    follow("no-grad", infer(cnn(2), "cuda"), infer(cnn(2), "cuda", gradients=False))
    fused = run(cnn(2), optimizer=partial(torch.optim.AdamW, fused=True), **small)
    follow("optimizer-temporaries", run(cnn(2), optimizer=torch.optim.AdamW, **small), fused)


@pytest.mark.cuda
def test_each_kind_on_a_gpu():
    follow_each_kind_on_a_gpu()


@pytest.mark.sweep
def test_each_kind_in_a_simulation():
    with simulate("a100-80gb"):
        follow_each_kind_on_a_gpu()
