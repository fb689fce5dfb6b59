"""The totals of ``profile_graph`` against a real ``measure``, arithmetic and published figures."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch import nn, randn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

from pytest_torchmem import profile_graph
from tests.support.graphs import Lambda, flops_of, measure_for_real, mlp
from tests.support.models import BlockMLP, Bottleneck, GPT2Small, resnet50
from tests.support.sizes import F32

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

TINY = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def tokens():
    return torch.randint(100, (2, 16))


def trainable(*shape):
    return randn(*shape, requires_grad=True)


def resnet():
    stem = nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, Bottleneck(16, 4, 1), Bottleneck(16, 8, 2), *head)


def bert():
    return transformers.BertModel(transformers.BertConfig(**TINY, intermediate_size=64))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY))


def llama(checkpointed=False):
    config = transformers.LlamaConfig(**TINY, intermediate_size=64, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config)
    if checkpointed:
        model.gradient_checkpointing_enable()
    return model


def teacher_then_student(self, x):
    with torch.no_grad():
        x = self.teacher(x)
    return self.student(x)


def gradient_penalty(self, x):
    return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)


def with_loss(loss):
    return Lambda(lambda self, x: loss(self.net(x), x[:, :8]), net=mlp()), randn(64, 32)


def transformer():
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    return nn.Transformer(16, 2, 1, 1, 32), randn(6, 2, 16), randn(5, 2, 16), None, mask


# Each gives a model and its arguments.
SAME_MEMORY = {
    "mlp": lambda: (mlp(), randn(4, 32)),
    "input with gradient": lambda: (mlp(), trainable(4, 32)),
    "resnet": lambda: (resnet(), randn(2, 3, 32, 32)),
    "bert": lambda: (bert(), tokens()),
    "gpt2": lambda: (gpt2(), tokens()),
    "llama": lambda: (llama(), tokens()),
    "gru": lambda: (nn.GRU(10, 20), randn(3, 3, 10)),
    "transformer with a causal mask": transformer,
    "bilinear": lambda: (nn.Bilinear(3, 4, 5), randn(8, 3), randn(8, 4)),
    "cdist": lambda: (Lambda(lambda _, x: torch.cdist(x, x)), trainable(80, 3)),
    "outer": lambda: (Lambda(lambda _, x: torch.outer(x[0], x[1])), trainable(2, 8)),
    "loss": lambda: with_loss(functional.mse_loss),
    "loss of logits": lambda: with_loss(functional.binary_cross_entropy_with_logits),
    "grid": lambda: (Lambda(lambda _, x: functional.affine_grid(x, (2, 1, 8, 8))), randn(2, 2, 3)),
    "autocast": lambda: (
        Lambda(torch.autocast("cpu")(lambda self, x: self.net(x)), net=mlp()),
        randn(4, 32),
    ),
    "no_grad inside": lambda: (
        Lambda(teacher_then_student, teacher=mlp(), student=nn.Linear(8, 8)),
        randn(4, 32),
    ),
    "backward inside": lambda: (Lambda(gradient_penalty, net=mlp()), trainable(4, 32)),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(mlp()[0]), randn(4, 32)),
    "torchscript": lambda: (torch.jit.trace(mlp(), randn(4, 32)), randn(4, 32)),
    "symbolic_trace": lambda: (torch.fx.symbolic_trace(resnet()), randn(2, 3, 32, 32)),
    "export": lambda: (torch.export.export(mlp(), (randn(4, 32),)).module(), randn(4, 32)),
}
# Here kernels, saved random states or transformers' tracing path hold other amounts.
SAME_FLOPS = {
    "bert with padding": lambda: (bert().eval(), tokens(), torch.arange(16).expand(2, 16) < 9),
    "checkpointed llama": lambda: (llama(checkpointed=True), tokens()),
    "checkpointed": lambda: (BlockMLP(checkpointed=True), randn(4, 128)),
    "reentrant": lambda: (BlockMLP(checkpointed=True, reentrant=True), trainable(4, 128)),
    "lstm": lambda: (nn.LSTM(10, 20, 2, bidirectional=True), randn(5, 3, 10)),
    "vmap": lambda: (Lambda(lambda self, x: torch.vmap(self.net)(x), net=mlp()), randn(3, 4, 32)),
}


@pytest.mark.parametrize("case", SAME_MEMORY | SAME_FLOPS)
def test_totals_equal_a_real_measurement(case):
    model, *args = (SAME_MEMORY | SAME_FLOPS)[case]()
    graph = profile_graph(model, *args)
    real, found = measure_for_real(model, *args), graph.measurement
    assert flops_of(graph) == flops_of(found) == flops_of(real)
    assert real.flops_forward > 0
    assert found.uncounted == real.uncounted
    assert not any("still held" in note for note in found.notes)
    for figure in ("weights", "buffers", "gradients"):
        assert getattr(found, figure) == getattr(real, figure)
    if case in SAME_MEMORY:
        # Autograd saves a Python number as a small tensor, which no operator returns.
        assert 0 <= real.activations - found.activations < 64
    if not isinstance(model, torch.fx.GraphModule):
        assert {name: (flops_of(layer), layer.calls) for name, layer in found.layers.items()} == {
            name: (flops_of(layer), layer.calls) for name, layer in real.layers.items()
        }


def test_the_peak_of_a_plain_step_equals_a_real_one():
    # Without the Tanh, the last product's kernel would make a copy of its expanded gradient.
    model, x = mlp().append(nn.Tanh()), randn(256, 32)
    assert profile_graph(model, x).measurement.peak == measure_for_real(model, x).peak


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_there_is_no_backward_pass(mode):
    layer = nn.TransformerEncoderLayer(512, 4, 512, batch_first=True).eval()
    with mode():
        graph = profile_graph(layer, randn(1, 64, 512))
        assert not torch.is_grad_enabled()
    assert flops_of(graph) == (6 * 2 * 64 * 512 * 512 + 2 * 2 * 64 * 64 * 512, 0)
    assert (graph.measurement.gradients, graph.measurement.activations) == (0, 64 * 512 * F32)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("place", [nullcontext, lambda: torch.device("meta"), FakeTensorMode])
def test_real_meta_and_fake_models_agree(place, inside):
    def attend(self, x):
        q = self.linear(x) + torch.ones(16)
        return functional.scaled_dot_product_attention(q, q, q)

    with place():
        model, x = Lambda(attend, linear=nn.Linear(16, 16)), torch.empty(1, 2, 8, 16)
        graph = profile_graph(model, x) if inside else None
    graph = graph or profile_graph(model, x)
    linear, attention = 2 * 16 * 16 * 16, 2 * 2 * 2 * 8 * 8 * 16
    assert flops_of(graph) == (linear + attention, linear + 2.5 * attention)
    assert (graph.measurement.device, graph.measurement.weights) == ("cpu", 17 * 16 * F32)


def test_a_meta_model_takes_real_inputs_and_may_be_of_any_size():
    model = nn.Linear(2**20, 2**20, bias=False, device="meta")
    graph = profile_graph(model, randn(1).expand(2**10, 2**20))
    assert flops_of(graph) == (2 * 2**50, 2 * 2**50)
    assert graph.measurement.gradients == 2**40 * F32


def test_resnet50_as_torchvision_publishes_it():
    with torch.device("meta"), torch.no_grad():
        graph = profile_graph(resnet50().eval(), torch.empty(1, 3, 224, 224))
    assert graph.measurement.weights == 25_557_032 * F32
    assert round(graph.flops_forward / 2 / 1e9, 3) == 4.089


def test_gpt2_as_nanogpt_publishes_it():
    with torch.device("meta"):
        graph = profile_graph(GPT2Small(), torch.zeros(1024, dtype=torch.long))
    assert (graph.flops_forward, graph.measurement.flops) == (291_648_307_200, 874_944_921_600)
    assert sum(node.parameters for node in graph.nodes) == 124_337_664 * F32


def test_frozen_weights_get_no_gradient():
    model = mlp()
    model[2].requires_grad_(False)
    graph = profile_graph(model, randn(4, 32))
    assert graph.flops_backward == 2 * 4 * 64 * 8 + 2 * 4 * 32 * 64
    assert graph.measurement.gradients == 33 * 64 * F32


def test_two_parameters_on_one_storage_count_once():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = nn.Parameter(model[0].weight.detach())
    assert profile_graph(model, randn(1, 8)).measurement.weights == 8 * 8 * F32


def test_flex_attention():
    graph = profile_graph(Lambda(lambda _, q: flex_attention(q, q, q)), randn(1, 8, 64, 32))
    assert (graph.flops_forward, graph.measurement.uncounted) == (2 * 2 * 8 * 64 * 64 * 32, ())


def test_batch_norm_that_reads_its_counter():
    graph = profile_graph(nn.BatchNorm1d(4, momentum=None), randn(8, 4))
    assert graph.measurement.buffers == 2 * 4 * F32 + 8


def test_padding_that_a_real_encoder_might_skip_is_counted_and_noted():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 1).eval()
    padding = {"src_key_padding_mask": torch.arange(8) >= torch.tensor([[8], [3]])}
    with torch.no_grad():
        graph = profile_graph(model, randn(2, 8, 32), kwargs=padding)
    assert graph.flops_forward == 2 * 16 * (4 * 32 * 32 + 2 * 32 * 64) + 2 * 2 * 2 * 8 * 8 * 32
    assert any("padded positions" in note for note in graph.measurement.notes)


def test_sparse_gradients_are_noted():
    graph = profile_graph(nn.Embedding(100, 8, sparse=True), tokens())
    assert any("sparse" in note for note in graph.measurement.notes)


def test_a_model_on_an_accelerator_is_noted():
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, x = Lambda(lambda _, x: x @ x), torch.empty(4, 4, device="cuda")
    graph = profile_graph(model, x)
    assert graph.flops_forward == 2 * 4 * 4 * 4
    assert any("on cuda" in note for note in graph.measurement.notes)


def test_figures_that_do_not_apply_are_none():
    found = profile_graph(mlp(), randn(4, 32)).measurement
    assert found.name == "graph"
    assert {found.optimizer, found.flops_optimizer, found.workspace, found.leak} == {None}
    assert found.communication is found.layers["0"].optimizer is None
    assert found.devices["cpu"].peak == found.peak
