"""Who is to blame: the layers of a measurement, and its source lines."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from pytest_torchmem import measure
from tests.support.sizes import F32


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(32, 512, bias=False)

    def forward(self, x):
        logits = self.proj(x)
        return logits.double().exp()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(2))
        self.head = Head()
        self.unused = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.generate(x)

    def generate(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@pytest.mark.parametrize("method", ["__call__", "forward", "generate"])
def test_layers_have_their_names_and_include_their_children(method):
    model, batch = Net(), torch.randn(8, 32)
    with measure() as step:
        getattr(model, method)(batch).sum().backward()
    layers = step.layers
    assert list(layers) == [name for name, _ in model.named_modules()]
    assert layers["blocks"].weights == layers["blocks"].gradients == 2 * 32 * 32 * F32
    assert layers["blocks"].activations == 2 * 8 * 32 * F32
    assert layers["head"].activations == 8 * 512 * 8
    assert layers["head.proj"].activations == 0
    assert layers["blocks.0"].flops_backward == layers["blocks.0"].flops_forward == 2 * 8 * 32 * 32
    assert layers["blocks.1"].flops_backward == 2 * 2 * 8 * 32 * 32
    assert layers[""].flops == step.flops
    assert (layers["head"].calls, layers["unused"].calls) == (1, 0)
    assert (layers["unused"].weights, layers["unused"].gradients) == (16 * F32, 0)


def test_the_largest_tensor_has_its_line_and_operator():
    model, batch = Net(), torch.randn(8, 32)
    with measure() as step:
        model(batch).sum().backward()
    largest = step.sources["activations"][0]
    assert (largest.amount, largest.operator, largest.layer) == (8 * 512 * 8, "aten::exp", "head")
    assert (largest.filename, largest.text) == (__file__, "return logits.double().exp()")


def test_lines_of_the_block_itself_and_operators_that_call_no_function():
    a = torch.ones(100)
    with measure() as step:
        b = a + a
        c = torch.outer(b, b)
    del c
    assert [(s.amount, s.operator, s.text) for s in step.sources["retained"]] == [
        (100 * 100 * F32, "aten::outer", "c = torch.outer(b, b)"),
        (100 * F32, "aten::add", "b = a + a"),
    ]


def test_a_gradient_is_blamed_on_the_forward_line():
    model = Head()
    with measure() as step:
        model(torch.ones(1, 32)).sum().backward()
    (source,) = step.sources["gradients"]
    assert (source.layer, source.text) == ("proj", "logits = self.proj(x)")


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda y: y.register_hook(lambda gradient: gradient.clamp(-1, 1)),
        lambda y: y.register_hook(lambda gradient: None),
        lambda y: y.grad_fn.register_prehook(lambda gradients: None),
        torch.Tensor.retain_grad,
    ],
)
def test_a_hook_on_its_output_does_not_take_a_layers_backward_pass_away(add_hook):
    model = nn.Sequential(nn.Linear(32, 16, bias=False))
    with measure() as step:
        output = model(torch.ones(8, 32))
        add_hook(output)
        output.sum().backward()
    assert step.layers["0"].flops_backward == 2 * 8 * 32 * 16


def test_a_backward_pass_without_its_forward_pass_is_noted():
    model = nn.Linear(32, 16, bias=False)
    loss = model(torch.ones(8, 32)).sum()
    with measure(model) as step:
        loss.backward()
    assert step.flops_backward == 2 * 8 * 32 * 16
    assert "older than the block" in step.notes[0]


def test_an_older_view_of_the_input_needs_no_note():
    model, batch = nn.Linear(32, 16), torch.ones(8 * 32, requires_grad=True).view(8, 32)
    with measure() as step:
        model(batch).sum().backward()
    assert step.notes == ()


def test_the_model_with_the_most_weights_keeps_bare_names():
    small, other = (nn.Sequential(nn.Linear(4, 4)) for _ in range(2))
    large, loss = nn.Sequential(nn.Linear(4, 64)), nn.MSELoss()
    with measure() as step:
        output = large(other(small(torch.ones(1, 4))))
        loss(output, output)
    assert {name: layer.weights for name, layer in step.layers.items()} == {
        **dict.fromkeys(["", "0"], 5 * 64 * F32),
        **dict.fromkeys(["Sequential", "Sequential.0"], 5 * 4 * F32),
        **dict.fromkeys(["Sequential-2", "Sequential-2.0"], 5 * 4 * F32),
        "MSELoss": 0,
    }


def test_a_shared_module_is_charged_to_the_parent_that_calls_it():
    shared = nn.Linear(8, 8, bias=False)
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared))
    with measure() as step:
        model(torch.ones(1, 8))
    once = 2 * 8 * 8
    assert {name: layer.flops for name, layer in step.layers.items()} == {
        "": 3 * once,
        "0": once,
        "0.0": 3 * once,
        "1": 2 * once,
    }
    assert step.weights == step.layers["1"].weights == 8 * 8 * F32


def test_a_module_made_inside_forward_belongs_to_its_maker():
    class Maker(nn.Module):
        def forward(self, x):
            return nn.Softmax(0)(functional.relu(x))

    with measure() as step:
        Maker()(torch.ones(16))
    assert list(step.layers) == [""]


def test_a_layer_has_its_simple_settings():
    model = nn.Sequential(nn.Conv1d(2, 4, 3).requires_grad_(False), nn.Dropout(0.25))
    with measure(model) as step:
        pass
    settings = step.layers["0"].settings
    assert (settings["out_channels"], settings["kernel_size"], settings["frozen"]) == (4, [3], True)
    assert step.layers["1"].settings == {"p": 0.25, "inplace": False}


def test_a_model_from_transformers_is_explained_by_its_own_lines():
    config = transformers.GPT2Config(
        n_layer=2, n_embd=32, n_head=2, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1000, (2, 16))
    with measure() as step:
        model(tokens, labels=tokens).loss.backward()
    assert step.weights == step.gradients == model.num_parameters() * F32
    per_block = 2 * 32 * 12 * 32 * 32 + 2 * 2 * 32 * 16 * 32
    assert step.flops_forward == 2 * per_block + 2 * 32 * 32 * 1000
    assert step.layers["lm_head"].settings["tied_to"] == "transformer.wte"
    assert "transformers" in step.sources["activations"][0].filename
    assert step.notes == ()
