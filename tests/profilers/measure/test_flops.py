import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn, randn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pytest_torchmem import measure
from tests.support.models import BlockMLP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def run(function, *arguments):
    with measure() as step:
        function(*arguments)
    return step


def trainable(*shape):
    return randn(*shape, requires_grad=True)


PRODUCTS = {
    "dot": (lambda: torch.dot(randn(8), randn(8)), 8),
    "vdot": (lambda: torch.vdot(randn(8), randn(8)), 8),
    "vecdot": (lambda: torch.linalg.vecdot(randn(3, 8), randn(8)), 3 * 8),
    "mv": (lambda: randn(4, 8) @ randn(8), 4 * 8),
    "vector by matrix": (lambda: randn(4) @ randn(4, 8), 4 * 8),
    "addmv": (lambda: torch.addmv(randn(4), randn(4, 8), randn(8)), 4 * 8),
    "outer": (lambda: torch.outer(randn(4), randn(8)), 4 * 8),
    "addr": (lambda: torch.addr(randn(4, 8), randn(4), randn(8)), 4 * 8),
    "addmm_": (lambda: randn(8, 32).addmm_(randn(8, 64), randn(64, 32)), 8 * 64 * 32),
    "out=": (lambda: torch.mm(randn(8, 64), randn(64, 32), out=randn(8, 32)), 8 * 64 * 32),
    "bmm": (lambda: randn(5, 80, 64) @ randn(5, 64, 32), 5 * 80 * 64 * 32),
    "strided bmm": (lambda: randn(5, 80, 128)[..., ::2] @ randn(5, 64, 32), 5 * 80 * 64 * 32),
    "broadcast": (lambda: randn(2, 1, 8, 6) @ randn(3, 6, 4), 2 * 3 * 8 * 6 * 4),
    "baddbmm": (lambda: torch.baddbmm(randn(1), randn(5, 8, 6), randn(5, 6, 4)), 5 * 8 * 6 * 4),
    "addbmm": (lambda: torch.addbmm(randn(1), randn(5, 8, 6), randn(5, 6, 4)), 5 * 8 * 6 * 4),
    "einsum": (lambda: torch.einsum("bij,bkj->bik", randn(5, 8, 6), randn(5, 4, 6)), 5 * 8 * 6 * 4),
    "tensordot": (lambda: torch.tensordot(randn(3, 4, 5), randn(4, 5, 6)), 3 * 4 * 5 * 6),
    "bilinear": (lambda: nn.Bilinear(3, 4, 5)(randn(8, 3), randn(8, 4)), 8 * 5 * (3 * 4 + 4)),
    "int8": (lambda: torch._int_mm(randn(32, 16).char(), randn(16, 8).char()), 32 * 16 * 8),
    "empty": (lambda: randn(0, 4) @ randn(4, 4), 0),
    "meta": (lambda: randn(8, 6, device="meta") @ randn(6, 4, device="meta"), 8 * 6 * 4),
    "vmap": (lambda: torch.vmap(torch.mm)(randn(5, 8, 6), randn(5, 6, 4)), 5 * 8 * 6 * 4),
    "autocast": (torch.autocast("cpu")(lambda: torch.mm(randn(8, 6), randn(6, 4))), 8 * 6 * 4),
    "inference": (torch.inference_mode()(lambda: nn.Linear(6, 4)(randn(2, 8, 6))), 2 * 8 * 6 * 4),
    "elementwise": (
        lambda: functional.interpolate(randn(1, 1, 4).softmax(-1), 8, mode="linear"),
        0,
    ),
}


@pytest.mark.parametrize(("function", "multiply_adds"), PRODUCTS.values(), ids=PRODUCTS)
def test_matrix_products(function, multiply_adds):
    step = run(function)
    assert (step.flops, step.uncounted) == (2 * multiply_adds, ())


def test_a_product_that_fails_is_not_counted():
    with measure() as step, pytest.raises(RuntimeError):
        randn(8, 6) @ randn(5, 4)
    assert step.flops == 0


@settings(max_examples=60)
@given(
    axes=st.integers(1, 3),
    transposed=st.booleans(),
    groups=st.integers(1, 3),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    padding=st.integers(0, 1),
    dilation=st.integers(1, 2),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    gradients=st.sampled_from([(True, True), (True, False), (False, True)]),
)
def test_convolutions(
    axes, transposed, groups, kernel, stride, padding, dilation, dtype, gradients
):
    kind = getattr(nn, f"Conv{'Transpose' if transposed else ''}{axes}d")
    shape = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    layer = kind(2 * groups, 3 * groups, kernel, dtype=dtype, **shape)
    layer.weight.requires_grad_(gradients[1])
    x = randn(2, 2 * groups, *[7] * axes, dtype=dtype, requires_grad=gradients[0])
    assume(kernel > 1 or not padding)
    with measure() as step:
        y = layer(x)
        y.sum().backward()
    # Each output sums over 2 channels; each input of a transposed one is spread over 3.
    forward = 2 * kernel**axes * (x.numel() * 3 if transposed else y.numel() * 2)
    assert (step.flops_forward, step.flops_backward) == (forward, forward * sum(gradients))
    assert not step.uncounted


def test_a_depthwise_convolution():
    layer, x = nn.Conv2d(32, 32, 3, padding=1, groups=32), trainable(1, 32, 16, 16)
    assert run(lambda: layer(x).sum().backward()).flops == 3 * 2 * 32 * 16 * 16 * 3 * 3


def test_same_padding_and_no_batch():
    assert run(nn.Conv2d(3, 5, 4, padding="same"), randn(3, 8, 8)).flops == 2 * 5 * 64 * 3 * 16


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("kernel", "backward"), [(SDPBackend.FLASH_ATTENTION, 2.5), (SDPBackend.MATH, 2)]
)
def test_attention(kernel, backward, causal):
    q, k, v = (trainable(1, 12, 64, 64) for _ in range(3))
    with measure() as step, sdpa_kernel(kernel):
        functional.scaled_dot_product_attention(q, k, v, is_causal=causal).sum().backward()
    assert step.flops_forward == 2 * 2 * 12 * 64 * 64 * 64
    assert step.flops_backward == backward * step.flops_forward


def test_attention_with_fewer_key_heads():
    q, k = randn(2, 8, 10, 16), randn(2, 2, 30, 16)
    step = run(lambda: functional.scaled_dot_product_attention(q, k, k, enable_gqa=True))
    assert step.flops == 2 * 2 * (2 * 8) * 10 * 30 * 16


def test_flex_attention_cold_and_warm():
    q = randn(1, 8, 64, 32)
    for _ in range(2):
        assert run(flex_attention, q, q, q).flops == 2 * 2 * 8 * 64 * 64 * 32


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers(kind, gates, onednn):
    with torch.backends.mkldnn.flags(enabled=onednn):
        one = run(kind(10, 20), randn(5, 3, 10))
        deep = run(
            kind(10, 20, 2, bias=False, bidirectional=True, batch_first=True), randn(3, 5, 10)
        )
    assert one.flops == 2 * 15 * gates * 20 * (10 + 20)
    assert deep.flops == 2 * 2 * 15 * gates * 20 * ((10 + 20) + (40 + 20))
    assert not one.uncounted + deep.uncounted


@pytest.mark.parametrize("onednn", [True, False])
def test_lstm_backward(onednn):
    layer, x, state = nn.LSTM(10, 20), trainable(5, 3, 10), trainable(1, 3, 20)
    with torch.backends.mkldnn.flags(enabled=onednn):
        step = run(lambda: layer(x, (state, state))[0].sum().backward())
    assert step.flops_backward == 2 * 72_000


@pytest.mark.parametrize("fused", [True, False])
def test_an_encoder_layer(fused):
    layer = nn.TransformerEncoderLayer(512, 4, 512, batch_first=True).train(not fused)
    with torch.no_grad():
        step = run(layer, randn(1, 64, 512))
    assert step.flops == 6 * 2 * 64 * 512 * 512 + 2 * 2 * 64 * 64 * 512
    # Watching must not switch the fused path off, as hooks would.
    assert step.layers["linear1"].calls == (0 if fused else 1)


def test_fused_multi_head_attention():
    layer, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), randn(2, 10, 32)
    with torch.no_grad():
        step = run(layer, x, x, x)
    assert step.flops == 4 * 2 * 20 * 32 * 32 + 2 * 2 * 20 * 10 * 32
    assert step.sources["flops"][0].operator == "aten::_native_multi_head_attention"


def test_a_fused_encoder_that_skips_padding():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), randn(2, 8, 32)
    padding = torch.arange(8) >= torch.tensor([[8], [3]])
    with torch.no_grad():
        step = run(lambda: model(x, src_key_padding_mask=padding))
    projections = 2 * (8 + 3) * (4 * 32 * 32 + 2 * 32 * 64)
    assert (step.flops, step.uncounted) == (projections + 2 * 2 * 2 * 8 * 8 * 32, ())


def test_autograd_grad_for_the_input_only():
    layer, x = nn.Linear(64, 32), trainable(8, 64)
    assert run(lambda: torch.autograd.grad(layer(x).sum(), x)).flops == 2 * 2 * 8 * 64 * 32


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes", "multiply_adds"),
    [
        (torch.mm, [(8, 6), (6, 4)], 8 * 6 * 4),
        (torch.autocast("cpu")(torch.mm), [(8, 6), (6, 4)], 8 * 6 * 4),
        (functional.linear, [(8, 6), (4, 6), (4,)], 8 * 6 * 4),
        (torch.addbmm, [(8, 4), (5, 8, 6), (5, 6, 4)], 5 * 8 * 6 * 4),
        (functional.conv1d, [(1, 2, 7), (4, 2, 3)], 5 * 4 * 2 * 3),
    ],
)
def test_forward_mode_adds_a_product_for_each_tangent(function, shapes, multiply_adds, transform):
    inputs = tuple(map(randn, shapes))
    if transform:
        step = run(torch.func.jvp, function, inputs, inputs)
    else:
        with forward_ad.dual_level():
            step = run(function, *(forward_ad.make_dual(x, x.clone()) for x in inputs))
    assert step.flops == 3 * 2 * multiply_adds


def test_one_layer_used_three_times():
    layer = nn.Linear(100, 100)
    step = run(nn.Sequential(layer, layer, layer), randn(1, 100))
    assert step.flops == step.layers["0"].flops_forward == 3 * 2 * 100 * 100
    assert step.layers["0"].calls == 3


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    x = torch.nested.nested_tensor([randn(3, 64), randn(5, 64)], layout=layout)
    assert run(nn.Linear(64, 32), x).flops == 2 * 8 * 64 * 32


def test_a_quantized_layer_is_named():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 32)))
    step = run(model, randn(8, 64))
    assert step.uncounted == ("quantized::linear_dynamic",)
    assert "packed" in " ".join(step.notes)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("product", [torch.mm, torch.matmul, torch.sparse.mm])
def test_a_sparse_product_is_named(layout, product):
    step = run(product, torch.eye(100).to_sparse(layout=layout), randn(100, 16))
    assert step.flops == 0
    assert len(step.uncounted) == 1


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.linalg.svd, "svd"),
        (torch.linalg.inv, "inv"),
        (torch.linalg.qr, "qr"),
        (torch.linalg.eigh, "eigh"),
        (lambda x: torch.linalg.solve(x, x), "solve"),
        (torch.fft.rfft2, "fft"),
        (lambda x: torch.cdist(x, x, p=1), "cdist"),
    ],
)
def test_heavy_operators_without_a_rule_are_named(function, name):
    step = run(function, randn(16, 16))
    assert any(name in operator for operator in step.uncounted)
    assert step.uncounted[0] in step.notes[-1]


def test_reentrant_checkpointing_recomputes_everything():
    model, x = BlockMLP(checkpointed=True, reentrant=True), trainable(4, 128)
    step = run(lambda: model(x).sum().backward())
    assert step.flops_forward == 16 * 2 * 4 * 128 * 512
    assert step.flops_backward == 3 * step.flops_forward
    assert step.layers["blocks.3"].flops_backward == step.flops_backward / 8
    assert step.layers["blocks.3"].calls == 1


@pytest.mark.parametrize(
    "last", [torch.mm, torch.autocast("cpu")(torch.mm), lambda x, w: (x * 1).addmm_(x, w)]
)
def test_the_product_that_checkpointing_breaks_off_is_not_counted(last):
    x, w = trainable(8, 8), trainable(8, 8)
    step = run(lambda: checkpoint(lambda: last(x @ w, w), use_reentrant=False).sum().backward())
    assert step.flops_backward == (1 + 4) * 2 * 8**3


def test_products_that_selective_checkpointing_replays_are_not_counted():
    x, w = trainable(8, 8), trainable(8, 8)

    def keep_products():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    with measure() as step:
        y = checkpoint(lambda: (x @ w).sin(), use_reentrant=False, context_fn=keep_products)
        y.sum().backward()
    assert (step.flops_forward, step.flops_backward) == (2 * 8**3, 2 * 2 * 8**3)


def test_a_frozen_layer_with_a_low_rank_adapter():
    base = nn.Linear(64, 64).requires_grad_(False)
    down, up, x = nn.Linear(64, 4, bias=False), nn.Linear(4, 64, bias=False), randn(8, 64)
    step = run(lambda: (base(x) + up(down(x))).sum().backward())
    assert step.gradients == 2 * 64 * 4 * 4
    assert step.flops_backward == 3 * 2 * 8 * 64 * 4


class Whitening(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad @ parameter.grad.T @ parameter.grad


def test_an_optimizers_products_are_told_from_its_closures():
    weight, x = trainable(4, 6), randn(8, 4)
    step = run(Whitening([weight]).step, lambda: (x @ weight).sum().backward())
    assert step.flops_forward == step.flops_backward == 2 * 8 * 4 * 6
    assert step.flops_optimizer == 2 * 2 * 4 * 6 * 4
    assert step.flops == 2 * 2 * 8 * 4 * 6 + step.flops_optimizer


def test_a_backward_pass_that_calls_the_engine_directly():
    weight, x = trainable(4, 6), randn(8, 4)
    with measure() as step:
        y = (x @ weight).exp()
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((y,), (y.detach(),), False, False, (), True, True)
    assert step.flops_backward == 2 * 8 * 4 * 6
    assert step.activations == math.prod(y.shape) * 4


def test_without_flops():
    with measure(flops=False) as step:
        nn.Linear(4, 4)(torch.linalg.inv(randn(4, 4)))
    assert step.flops is step.flops_forward is step.layers[""].flops_backward is None
    assert not step.uncounted
