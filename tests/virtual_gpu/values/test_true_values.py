"""Small tensors hold what the CPU computes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("all_true")]


def outputs_and_gradients(function, inputs, device, dtype=None):
    inputs = [one.detach().to(device, dtype).requires_grad_() for one in inputs]
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).to(device, dtype)
    outputs = torch.utils._pytree.tree_leaves(function(*inputs))
    sum((one * one.flip(-1)).sum() for one in outputs).backward()
    found = [*outputs, *(one.grad for one in inputs)]
    if isinstance(function, nn.Module):
        found += [*(weight.grad for weight in function.parameters()), *function.buffers()]
    return [one.float().cpu() for one in found]


def assert_same_as_cpu(function, *shapes, dtype=None, tolerance=1e-3):
    inputs = [torch.randn(shape).to(dtype).float() for shape in shapes]
    expected = outputs_and_gradients(function, inputs, "cpu")
    actual = outputs_and_gradients(function, inputs, "cuda", dtype)
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def inverse_permutation(x):
    inverse = torch.empty_like(order := x.flatten().argsort())
    inverse[order] = torch.arange(12, device=x.device)
    return inverse


def filled_by_columns(x):
    result = torch.empty_like(x)
    result[:, ::2], result[:, 1::2] = x[:, :2], x[:, 2:]
    return result


EXPRESSIONS = {
    "numbers": lambda x: (x % 3, 2**x, 1 - x, x.long() // 2, x.sum() * 0.1, x.half() * 0.1),
    "numbers on the device": lambda x: (
        torch.searchsorted(x[0].sort().values, 0.5),
        torch.isin(1, x.long()),
        torch.where(x > 0, x, 2),
    ),
    "in place": lambda x: x.clone().add_(x).addmm_(x, x.T @ x).clamp_(max=3),
    "out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "ignored operand": lambda x: torch.baddbmm(x.new_empty(1, 3, 3), x[None], x.T[None], beta=0),
    "conjugate": lambda x: (z := torch.complex(x, x + 1)) @ z.mH,
    "resized": lambda x: x.clone().resize_(400)[:12],
    "nonzero": lambda x: ((x > 0).nonzero(), *torch.where(x > 0)),
    "boolean index": lambda x: (x[x > 0], x.masked_select(x < 0), x.index_put([x > 0], x[0, 0])),
    "unique": lambda x: x.long().unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x: ((x > 0).unique(), x.sign().unique(dim=1, return_counts=True)[1]),
    "unique runs": lambda x: x.long().flatten().unique_consecutive(return_counts=True),
    "bincount": lambda x: x.flatten().abs().mul(3).long().bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x[:, 0].abs().long() + 1, 0),
    "one_hot": lambda x: F.one_hot(x.argmax(1)),
    "mode": lambda x: torch.mode(x, out=(x.new_ones(3), x.new_ones(3).long()))[0],
    "conjugated in place": lambda x: torch.complex(x, x).conj_physical_(),
    "coalesce": lambda x: (
        torch.sparse_coo_tensor(x[None, :, 0].gt(0), x, (2, 4), check_invariants=False)
        .coalesce()
        .values()
    ),
    "cummax": lambda x: tuple(x.cummax(1)),
    "half to float": lambda x: x.half().softmax(1, dtype=torch.float32),
    "predicates": lambda x: (torch.equal(x, x + 0), torch.equal(x, x + 1), torch.allclose(x, x)),
    "scattered into empty": inverse_permutation,
    "sliced into empty": filled_by_columns,
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_an_expression_equals_the_cpus(expression):
    x = torch.randn(3, 4)
    assert_close(expression(x.cuda()), expression(x), check_device=False)


LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, output_padding=1), (2, 4, 5)),
    "batch norm": (lambda: nn.BatchNorm2d(4), (2, 4, 5, 5)),
    "frozen batch norm": (lambda: nn.BatchNorm2d(4).eval(), (2, 4, 5, 5)),
    "flat batch norm": (lambda: nn.BatchNorm1d(4).eval(), (6, 4)),
    "rms norm": (lambda: nn.RMSNorm(8), (2, 3, 8)),
    "log sigmoid": (nn.LogSigmoid, (2, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0), (5, 2, 16)),
    "lstm": (lambda: nn.LSTM(4, 6, 2, bidirectional=True, batch_first=True), (2, 5, 4)),
    "projected lstm": (lambda: nn.LSTM(4, 6, proj_size=3, bias=False), (5, 2, 4)),
    "gru": (lambda: nn.GRU(4, 6, 2), (5, 2, 4)),
    "rnn": (lambda: nn.RNN(4, 6), (5, 2, 4)),
    "lstm cell": (lambda: nn.LSTMCell(4, 6), (2, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 6), (2, 4)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
def test_a_layer_and_its_gradients_equal_the_cpus(make, shape):
    assert_same_as_cpu(make(), shape)


@pytest.mark.parametrize("make", [nn.LayerNorm, nn.RMSNorm, lambda n: nn.GroupNorm(2, n)])
def test_a_norm_in_half_precision_keeps_its_statistics_in_fp32(make):
    assert_same_as_cpu(make(8), (4, 8, 8), dtype=torch.float16, tolerance=0.05)


FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.parametrize("backend", FUSED, ids=lambda backend: backend.name)
def test_attention_equals_the_cpus(backend):
    def attend(*operands):
        with sdpa_kernel(backend if operands[0].is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=heads < 4)

    heads = 4 if backend == SDPBackend.EFFICIENT_ATTENTION else 2
    shapes = (2, 4, 9, 16), (2, heads, 9, 16), (2, heads, 9, 16)
    assert_same_as_cpu(attend, *shapes, dtype=torch.float16, tolerance=0.02)


def test_attention_has_a_gradient_for_its_bias():
    assert_same_as_cpu(F.scaled_dot_product_attention, *[(2, 2, 9, 16)] * 3, (2, 1, 9, 9))


@pytest.mark.parametrize("backend", FUSED, ids=lambda backend: backend.name)
def test_attention_drops_the_same_weights_in_backward(backend):
    query = torch.randn(1, 1, 16, 16, device="cuda", dtype=torch.float16)
    identity = torch.eye(16).to(query)[None, None].requires_grad_()
    with sdpa_kernel(backend):
        weights = F.scaled_dot_product_attention(query / 4, query, identity, dropout_p=0.5)
    weights.backward(identity.detach())
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_close(identity.grad, weights.mT)


def test_a_histogram_counts_integers():
    assert torch.tensor([0, 2, 2], device="cuda").histc(3, 0, 2).tolist() == [1, 0, 2]


def test_a_grouped_product_multiplies_each_group_by_its_own_matrix():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs bf16")
    rows, weights = torch.randn(16, 8).bfloat16(), torch.randn(2, 8, 8).bfloat16()
    ends = torch.tensor([8, 16], dtype=torch.int32, device="cuda")
    product = torch._grouped_mm(rows.cuda(), weights.cuda().mT, ends)
    assert_close(product.cpu(), torch.cat([rows[:8] @ weights[0].T, rows[8:] @ weights[1].T]))


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.SGD])
def test_training_follows_the_cpu(optimizer_type, options):
    def losses(model, data):
        optimizer, found = optimizer_type(model.parameters(), lr=0.05, **options), []
        for _ in range(3):
            (loss := model(data).square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    model, data = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)), torch.randn(5, 4)
    assert losses(copy.deepcopy(model).cuda(), data.cuda()) == pytest.approx(losses(model, data))


def test_a_scaler_skips_the_step_that_really_overflows():
    weight = nn.Parameter(torch.ones(1, 1, device="cuda"))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.25), torch.GradScaler(init_scale=2.0**16)
    for expected in (1, 1 - 0.25):  # fp16 ends just below 2**16.
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = (weight @ torch.ones_like(weight)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (weight.item(), scaler.get_scale()) == (expected, 2**15)


def test_random_values_follow_cudas_seed_and_leave_the_cpus_alone():
    def draw():
        ones = torch.ones(64, device="cuda")
        return torch.stack(
            [torch.randn_like(ones), F.dropout(ones), torch.randperm(64, device="cuda")]
        )

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    state = torch.get_rng_state()
    assert torch.equal(draw(), first)
    assert (first != second).any(1).all()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_replays_its_dropout(use_reentrant):
    ones = torch.ones(64, device="cuda", requires_grad=True)
    dropped = checkpoint(F.dropout, ones, use_reentrant=use_reentrant)
    dropped.sum().backward()
    assert set(dropped.tolist()) == {0, 2}
    assert torch.equal(ones.grad, dropped)


def sum_of_squares():
    return (torch.arange(4.0, device="cuda")[None] @ torch.arange(4.0, device="cuda")).item()


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cuda"),
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cuda"),
        lambda: FlopCounterMode(display=False),
    ],
)
def test_values_are_true_in_any_mode(context):
    with context():
        assert sum_of_squares() == 1 + 4 + 9


def test_values_are_true_on_another_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(sum_of_squares).result() == 1 + 4 + 9


def test_values_are_true_under_function_transforms():
    x = torch.randn(3, 4, device="cuda")
    assert_close(torch.vmap(torch.func.grad(lambda row: row.square().sum()))(x), 2 * x)


def test_values_are_true_in_a_subclass_that_dispatches_to_torch():
    class Passing(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return super().__torch_dispatch__(function, types, args, kwargs or {})

    ones = torch.Tensor._make_subclass(Passing, torch.ones(1, 2, 2, device="cuda"))
    assert torch.bmm(ones, ones).sum().item() == 2 * 2 * 2


def test_a_list_with_tensors_of_both_devices_is_updated_once():
    tensors = [torch.zeros(1), torch.zeros(1, device="cuda")]
    torch._foreach_add_(tensors, 1)
    assert [one.item() for one in tensors] == [1, 1]


def test_an_assertion_on_the_device_fails():
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch._assert_async(torch.zeros((), device="cuda"))


def test_an_extension_gets_its_values_and_its_shape_from_its_cpu_kernel():
    operators = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]], device="cuda")
    assert operators.nms(boxes, boxes.new_tensor([0.9, 0.8, 0.7]), 0.5).tolist() == [0, 2]


def test_a_mixture_of_experts_generates_what_the_cpu_does():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.MixtralForCausalLM(config).eval()
    tokens = torch.tensor([[0, 5, 6], [7, 8, 9]])

    def loss_and_tokens(device):
        given = {"input_ids": tokens.to(device), "attention_mask": tokens.sign().to(device)}
        loss = model.to(device)(**given, labels=given["input_ids"]).loss
        return loss.cpu(), model.generate(**given, max_new_tokens=3).cpu()

    assert_close(loss_and_tokens("cuda"), loss_and_tokens("cpu"))
