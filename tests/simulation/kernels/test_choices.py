"""A simulation takes the operators that a GPU would, and counts what they keep."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from pytest_torchmem import measure, measure_steps, simulate
from pytest_torchmem.simulation.kernels.registry import KERNELS
from tests.simulation.test_agreement import llama
from tests.support.sizes import F32, MiB, about

HALF = 2
bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32


def attention_kernel(gpu, dtype, width=64, keys=128, **options):
    with simulate(gpu):
        query = torch.randn(2, 4, 128, width, dtype=dtype, requires_grad=True)
        key = torch.randn(2, 4, keys, width, dtype=dtype)
        if options.pop("masked", False):
            options["attn_mask"] = torch.rand(128, keys) > 0.5
        with measure() as step:
            functional.scaled_dot_product_attention(query, key, key, **options).sum().backward()
    return {
        re.search("Flash|Efficient|Cudnn|Bmm", s.operator)[0]
        for s in step.sources["flops_backward"]
    }


@pytest.mark.parametrize(
    ("gpu", "dtype", "options", "kernel"),
    [
        ("a100-40gb", bf16, {"dropout_p": 0.1, "is_causal": True}, "Flash"),
        ("a100-40gb", fp16, {"width": 20}, "Flash"),
        ("a100-40gb", bf16, {"masked": True, "keys": 125}, "Efficient"),
        ("a100-40gb", bf16, {"width": 264}, "Efficient"),
        ("a100-40gb", bf16, {"keys": 64, "is_causal": True}, "Efficient"),
        ("a100-40gb", fp32, {"dropout_p": 0.1}, "Efficient"),
        ("a100-40gb", fp32, {"width": 6}, "Bmm"),
        ("a100-40gb", torch.float64, {}, "Bmm"),
        ("rtx-3090", bf16, {"width": 224}, "Efficient"),
        ("t4", fp16, {}, "Efficient"),
        ("t4", bf16, {}, "Bmm"),
        ("h100", bf16, {"masked": True}, "Cudnn"),
        ("h100", fp32, {}, "Efficient"),
    ],
)
def test_attention(gpu, dtype, options, kernel):
    assert attention_kernel(gpu, dtype, **options) == {kernel}


def test_the_users_choice_of_attention_holds():
    with sdpa_kernel(SDPBackend.MATH):
        assert attention_kernel("h100", bf16) == {"Bmm"}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="none of the"):
        attention_kernel("h100", fp32)


@pytest.mark.parametrize(
    ("order", "kernel"),
    [
        ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], "Bmm"),
        ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], "Efficient"),
        ([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], "Cudnn"),
    ],
)
def test_the_users_order_of_attention_kernels_holds(order, kernel):
    with sdpa_kernel(order, set_priority=True):
        assert attention_kernel("a100-40gb", bf16) == {kernel}


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older torch takes the math kernel")
def test_one_key_head_is_fused_without_enable_gqa():
    with simulate("a100-80gb"):
        query, key = (torch.empty(4, heads, 4096, 128, dtype=bf16) for heads in (32, 1))
        with measure() as step:
            functional.scaled_dot_product_attention(query, key, key)
    assert step.peak == about(query.nbytes + 4 * 32 * 4096 * F32)


@pytest.mark.parametrize("mask", [{}, {"attention_mask": torch.ones_like}])
def test_transformers_keeps_flash_attention(mask):
    with simulate("a100-40gb"):
        step, (model, *_) = llama(**mask)
        model.to(bf16)
        result = measure_steps(step, warmup=0, steps=1)
    operators = {source.operator for source in result.sources["flops_backward"]}
    assert "ScaledDotProductFlashAttentionBackward0" in operators


@pytest.mark.parametrize(
    ("layer", "kept"),
    [
        (lambda: nn.Dropout(0.1), 512 * 1024),
        (lambda: nn.LayerNorm(1024), 2 * 512 * F32),
        (lambda: nn.RMSNorm(1024), 512 * F32),
        (lambda: nn.BatchNorm1d(1024), 2 * 1024 * F32),
        (nn.LogSigmoid, 0),
    ],
    ids=["a mask of bytes", "layer norm", "fused RMSNorm", "batch norm", "log-sigmoid"],
)
def test_what_a_bf16_layer_keeps_beside_its_output(layer, kept):
    with simulate():
        module, x = layer().to(bf16), torch.randn(512, 1024, dtype=bf16, requires_grad=True)
        with measure() as step:
            y = module(x)
        y.sum().backward()
        assert x.grad.shape == x.shape
    assert step.activations == about(512 * 1024 * HALF + kept)


def test_recomputation_follows_the_same_choices():
    with simulate("a100-40gb"):
        layer, x = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), torch.randn(2, 32, 64)
        with measure() as step:
            with torch.autocast("cuda", bf16):
                y = checkpoint(layer, x, use_reentrant=False)
            y.sum().backward()
    operators = {source.operator for source in step.sources["flops_backward"]}
    assert "ScaledDotProductFlashAttentionBackward0" in operators


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (lambda x: x.float() @ x.float().T, fp16),
        (lambda x: torch.einsum("ab,cb", x.float(), x.float()), fp16),
        (lambda x: nn.GRU(8, 8)(x.float())[0], fp16),
        *((f, fp32) for f in (torch.sum, torch.exp, torch.norm, lambda x: x**2)),
        (lambda x: x.softmax(-1), fp32),
        (lambda x: x.softmax(-1, dtype=fp16), fp16),
        (lambda x: functional.layer_norm(x, [8]), fp32),
        (lambda x: torch.dot(x[0], x[0].float()), fp32),
        (lambda x: torch.dot(x[0], x[0]), fp16),
        (lambda x: x.double() @ x.double().T, torch.float64),
        # The CPU's autocast widens this one.
        (lambda x: functional.avg_pool3d(x[None, None], 1), fp16),
    ],
)
def test_autocast(compute, dtype):
    with simulate(), torch.autocast("cuda"):
        assert compute(torch.randn(4, 8, dtype=fp16)).dtype is dtype


def test_autocasts_tables_are_those_of_torchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()

    def listed(policy):
        body = re.search(rf"define AT_FORALL_{policy}\(_\)((?:.*\\\n)*.*)", header)[1]
        return set(re.findall(r"_\((\w+)", body))

    def having(policy):
        return {name[len("aten::") :] for name in KERNELS if KERNELS[name].autocast == policy}

    assert listed("LOWER_PRECISION_FP") <= having("lower")
    assert listed("FP32_SET_OPT_DTYPE") == having("fp32_result")
    assert listed("PROMOTE") == having("widest")
    assert not listed("FP32") & (having("lower") | having("fp32_result") | having("widest"))


def test_autocast_casts_a_weight_once_and_lets_go_of_the_copy():
    with simulate():
        layer, x = nn.Linear(1024, 1024, bias=False), torch.randn(1, 1024, dtype=fp16)
        with measure() as step, torch.autocast("cuda"):
            layer(layer(x))
    assert step.peak - step.weights == 1024 * 1024 * HALF + 2 * 1024 * HALF
    assert step.retained == 0


def test_cross_entropy_widens_after_the_softmax():
    with simulate():
        logits = torch.randn(256, 1024, dtype=bf16, requires_grad=True)
        targets = torch.randint(1024, (256,))
        with measure() as step, torch.autocast("cuda", bf16):
            functional.cross_entropy(logits, targets).backward()
    assert step.activations == about(256 * 1024 * (HALF + F32))


@pytest.mark.parametrize(("foreach", "extra"), [(None, 16 * 256 * 256), (False, 3 * 256 * 256)])
def test_optimizers_work_on_all_parameters_at_once_by_default(foreach, extra):
    with simulate():
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
        model(torch.randn(1, 256)).sum().backward()
        step = measure_steps(optimizer.step, model, steps=1)
    assert step.peak - step.weights - step.gradients - step.optimizer == about(extra * F32)


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers_are_one_call_of_cudnn(kind, gates):
    with simulate():
        layer, x = kind(10, 20, batch_first=True), torch.randn(3, 5, 10)
        with measure() as step:
            output = layer(x)[0]
            output.sum().backward()
    assert output.shape == (3, 5, 20)
    assert step.flops_forward == 2 * 3 * 5 * gates * 20 * (10 + 20)
    assert step.gradients == step.weights
    assert any("estimate" in note for note in step.notes)


def test_softmax_backward_holds_a_product():
    with simulate():
        x, gradient = torch.randn(1024, 1024, requires_grad=True), torch.randn(1024, 1024)
        y = x.softmax(-1)
        with measure() as step:
            y.backward(gradient)
    assert step.peak == 2 * 4 * MiB
