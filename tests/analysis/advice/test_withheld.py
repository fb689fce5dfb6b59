"""Advice that would not help, or would break the code, is not given."""

import pytest
import torch
from torch import nn

from pytest_torchmem import measure, measure_steps, simulate
from tests.support.advised import advice_of, assert_saves, cnn, gpt, infer, train

MIB = 2**20


def mlp():
    blocks = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(3))
    return nn.Sequential(*blocks)


def codes(step):
    return [one.code for one in step.advice]


def test_no_checkpoint_while_the_peak_is_in_the_optimizer():
    step = train(cnn(), batch=1, length=8, optimizer=torch.optim.AdamW)
    assert codes(step) == []


def test_no_checkpoint_for_a_model_without_repeated_blocks():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    with measure(model) as step:
        for _ in range(2):
            model(torch.ones(1024, 64)).sum().backward()
    assert codes(step) == []


def test_no_fused_optimizer_while_the_peak_is_in_backward():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with measure(model, optimizer) as step:
        model(torch.ones(2048, 64)).sum().backward()
        optimizer.step()
    assert codes(step) == ["checkpoint"]


@pytest.mark.parametrize("flops", [True, False])
def test_gradients_that_are_accumulated_are_not_stale(flops):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        for _ in range(2):
            model(torch.ones(128, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert advice_of(measure_steps(step, model, steps=1, flops=flops), "stale-gradients") is None
    model(torch.ones(1, 64)).sum().backward()
    with measure(model, flops=flops) as second_half:
        step()
    assert advice_of(second_half, "stale-gradients") is None


def test_a_frozen_model_needs_no_no_grad():
    model = mlp().requires_grad_(False)
    with measure(model) as step:
        model(torch.ones(1024, 64))
    assert codes(step) == []


def test_a_block_that_raises_may_have_had_a_backward_pass_to_come():
    model = mlp()
    with pytest.raises(ZeroDivisionError), measure(model) as step:
        _ = model(torch.ones(1024, 64)), 1 / 0
    assert codes(step) == []


def test_a_tensor_is_released_only_if_nothing_reads_it_again():
    def run(last_use):
        with measure() as step:
            first = torch.ones(MIB)
            total = first.sum()
            total += torch.ones(2 * MIB).sum()
            if last_use == "sum":
                total += first.sum()
            elif last_use == "copy":
                [first][0].to(torch.int8)
            elif last_use == "numpy":
                first.numpy()
        return [(one.code, one.saves) for one in step.advice]

    assert run(None) == [("release", 4 * MIB)]
    assert run("sum") == run("copy") == run("numpy") == []


def test_a_tensor_that_autograd_has_saved_is_not_released():
    weight = torch.ones(MIB, requires_grad=True)
    with measure() as step:
        saved = weight.exp()
        loss = saved.sum() + torch.ones(4 * MIB).sum()
        loss.backward()
    assert codes(step) == []


def test_a_gradient_that_is_passed_to_backward_is_not_released():
    model = nn.Linear(64, 1024)
    with measure(model) as step:
        output = model(torch.ones(256, 64))
        gradient = torch.ones_like(output)
        output.backward(gradient)
    assert codes(step) == []


def test_a_list_of_the_users_is_named():
    def run(keeps):
        history = []
        with measure() as step:
            for _ in range(3):
                result = torch.ones(MIB)
                if keeps:
                    history.append(result)
                del result
        return step

    assert "`history` keeps" in assert_saves("release", run(True), run(False))


def test_a_tensor_is_followed_through_returns_and_tuples():
    def forward():
        with torch.no_grad():
            scores = torch.ones(MIB)
            loss, logits = scores.sum(), scores
            return loss, logits

    with measure() as step:
        total, unused = forward()
        total = total + torch.ones(2 * MIB).sum()
    (advice,) = step.advice
    assert (advice.saves, "`del unused`" in advice.text) == (unused.nbytes, True)


@pytest.mark.parametrize("change", ["softcap", "weights are used", "short"])
def test_attention_that_fusing_cannot_help(change):
    q = k = v = torch.ones(2, 4, 4 if change == "short" else 128, 16)
    with measure(q) as step:
        scores = q @ k.mT
        weights = (scores.tanh() if change == "softcap" else scores).softmax(-1)
        mixed = weights @ v
        if change == "weights are used":
            mixed.sum() + weights.square().sum()
    assert advice_of(step, "fused-attention") is None


@pytest.mark.parametrize(("gpu", "is_given"), [("t4", False), ("a100-80gb", True)])
def test_attention_in_bfloat16_is_fused_only_from_ampere_on(gpu, is_given):
    with simulate(gpu):
        step = infer(gpt(fused=False, depth=1), "cuda", autocast=True)
    assert ("fused-attention" in codes(step)) == is_given


def test_without_shapes_only_what_needs_none_is_given():
    faulty = train(cnn(), zero="between", holds_outputs=True, flops=False)
    assert codes(faulty) == ["stale-gradients"]
    assert_saves("stale-gradients", faulty, train(cnn(), holds_outputs=True, flops=False))
