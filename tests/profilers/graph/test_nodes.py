"""The graph that ``profile_graph`` returns, and each node's figures."""

import inspect
from dataclasses import dataclass

import pytest
import torch
from torch import fx, nn, randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from pytest_torchmem import profile_graph
from tests.support.graphs import Lambda, by_name, flops_of, mlp
from tests.support.sizes import F32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32, bias=False)

    def forward(self, x, scale=None):
        hidden = self.up(x).relu_()
        out = self.down(hidden if scale is None else hidden * scale)
        out += x
        return out.view(-1)


class Branching(Block):
    """A symbolic trace cannot follow a branch on a shape."""

    def forward(self, x, scale=None):
        return super().forward(x, scale) if x.shape[0] > 1 else x


def line_with(text):
    lines, first = inspect.getsourcelines(Block)
    return first + next(index for index, line in enumerate(lines) if text in line)


def test_each_column():
    nodes = by_name(profile_graph(Block(), randn(4, 32)))
    up, relu, down, view = (nodes[name] for name in ("up", "relu_", "down", "view"))
    hidden, out = 4 * 64 * F32, 4 * 32 * F32
    assert [node.kind for node in (nodes["x"], up, relu, nodes["output"])] == [
        "placeholder",
        "call_module",
        "call_method",
        "output",
    ]
    assert (up.module, up.filename, up.lineno) == ("up", __file__, line_with("self.up(x)"))
    assert flops_of(up) == (2 * 4 * 32 * 64, 2 * 4 * 32 * 64)
    assert flops_of(down) == (2 * 4 * 64 * 32, 2 * 2 * 4 * 64 * 32)
    assert [node.flops_elementwise for node in (up, relu, view)] == [0, 4 * 64, 0]
    assert (up.parameters, down.parameters) == (33 * 64 * F32, 64 * 32 * F32)
    assert [node.output for node in (up, relu, down, view)] == [hidden, hidden, out, out]
    assert [node.incremental for node in (up, relu, down, view)] == [hidden, 0, out, 0]
    assert [node.accumulated for node in (up, view)] == [hidden, hidden + out]
    assert (up.backward, relu.backward) == (up.parameters, hidden)
    assert down.backward == down.parameters + hidden
    assert {(node.temporary, node.communication) for node in nodes.values()} == {(0, None)}


def test_temporaries_and_released_memory():
    model = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    with torch.no_grad():
        _, relu, pool, _ = profile_graph(model, randn(1, 1, 8, 8)).nodes
    assert (relu.temporary, relu.accumulated) == (0, 64 * F32)
    # The pool drops its indices, and its input dies with it.
    assert (pool.temporary, pool.incremental) == (16 * 8, (16 - 64) * F32)


def test_a_layer_used_twice_has_two_nodes_and_one_set_of_parameters():
    layer = nn.Linear(8, 8, bias=False)
    graph = profile_graph(nn.Sequential(layer, layer), randn(1, 8))
    assert [(n.flops_forward, n.parameters) for n in graph.nodes[1:3]] == [
        (2 * 8 * 8, 8 * 8 * F32),
        (2 * 8 * 8, 0),
    ]
    assert graph.measurement.layers["0"].calls == 2


def test_a_model_that_fx_cannot_follow_gets_a_node_for_each_operator():
    nodes = by_name(profile_graph(nn.Sequential(Branching()), randn(4, 32)))
    assert (nodes["addmm"].module, nodes["addmm"].lineno) == ("0.up", line_with("self.up(x)"))
    assert (nodes["add_"].module, nodes["add_"].lineno) == ("0", line_with("out += x"))
    assert flops_of(nodes["mm"]) == (2 * 4 * 64 * 32, 2 * 2 * 4 * 64 * 32)
    assert nodes["mm"].parameters == 64 * 32 * F32
    assert not any(name.startswith("detach") for name in nodes)


def test_a_symbolic_trace_that_takes_the_wrong_branch_is_not_used():
    model = Lambda(lambda self, x: self.net(x) if isinstance(x, torch.Tensor) else x, net=mlp())
    x = randn(4, 32)
    assert fx.symbolic_trace(model)(x) is x
    graph = profile_graph(model, x)
    assert graph.flops_forward == 2 * 4 * 64 * (32 + 8)
    torch.testing.assert_close(graph.graph_module(x), model(x))


@pytest.mark.parametrize("kwargs", [{}, {"scale": 2.0}, {"scale": torch.tensor([2.0])}])
@pytest.mark.parametrize("kind", [Block, Branching])
def test_the_returned_graph_computes_what_the_model_does(kind, kwargs):
    model, x = kind(), randn(4, 32)
    graph = profile_graph(model, x, kwargs=kwargs)
    assert ("up" in by_name(graph)) == (kind is Block)
    tensors = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
    torch.testing.assert_close(graph.graph_module(x, **tensors), model(x, **kwargs))
    assert [node.meta["torchmem"] for node in graph.graph_module.graph.nodes] == list(graph.nodes)


def test_constants_and_several_results_are_in_the_returned_graph():
    def function(self, x):
        _, second = (x * torch.tensor([1.0, 2.0]) + self.offset).chunk(len(x))
        return {"largest": second.max(1).values, "count": 2}

    model, x = Lambda(function, offset=randn(2)), randn(2, 2)
    torch.testing.assert_close(profile_graph(model, x).graph_module(x), model(x))


@dataclass
class Batch:
    left: torch.Tensor
    right: tuple


def test_nested_inputs_and_outputs():
    def function(self, x):
        left, right = x["batch"].left, x["batch"].right[0]
        return {"a": [self.a(left)], "b": torch.distributions.Normal(self.b(right), 1.0, False)}

    model = Lambda(function, a=nn.Linear(8, 2), b=nn.Linear(8, 4))
    batch = Batch(randn(1, 8), (randn(1, 8, requires_grad=True),))
    graph = profile_graph(model, kwargs={"x": {"batch": batch}})
    assert graph.flops_backward == 2 * 8 * 2 + 2 * 2 * 8 * 4
    assert [node.name for node in graph.nodes if node.kind == "placeholder"] == ["x_0", "x_1"]
    assert batch.right[0].grad is None


TRACERS = {
    "symbolic_trace": lambda model, x: fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_module_keeps_its_own_nodes(tracer):
    x = randn(4, 32)
    given = TRACERS[tracer](nn.Sequential(mlp()), x)
    graph = profile_graph(given, x)
    assert [node.name for node in graph.nodes] == [node.name for node in given.graph.nodes]
    assert not any("torchmem" in node.meta for node in given.graph.nodes)
    products = [node for node in graph.nodes if node.flops_forward]
    assert list(map(flops_of, products)) == [
        (2 * 4 * 32 * 64,) * 2,
        (2 * 4 * 64 * 8, 4 * 4 * 64 * 8),
    ]
    torch.testing.assert_close(graph.graph_module(x), given(x))
    if tracer != "make_fx":  # It records no modules.
        assert [node.module for node in products] == ["0.0", "0.2"]
        assert flops_of(graph.measurement.layers["0"]) == flops_of(graph)
        assert graph.measurement.layers["0.2"].calls == 1


def test_an_exported_graph_keeps_its_source_lines():
    x, scale = randn(4, 32), {"scale": randn(1)}
    graph = profile_graph(torch.export.export(Block(), (x,), scale).module(), x, kwargs=scale)
    assert by_name(graph)["linear"].lineno == line_with("self.up(x)")


ELEMENTS = 2 * 4 * 6 * 6
ELEMENTWISE = {
    "activation": (nn.GELU(), ELEMENTS),
    "untagged activation": (nn.Hardswish(), ELEMENTS),
    "arithmetic": (Lambda(lambda _, x: 1 - x * x), 2 * ELEMENTS),
    "copies and views": (Lambda(lambda _, x: torch.cat([x.mT.contiguous(), x.half()])), 0),
    "whole numbers": (Lambda(lambda _, x: x.long() + 1), 0),
    "reduction": (Lambda(lambda _, x: x.mean(1)), ELEMENTS),
    "softmax": (nn.Softmax(1), 5 * ELEMENTS),
    "layer norm": (nn.LayerNorm(6), (5 + 2) * ELEMENTS),
    "bare layer norm": (nn.LayerNorm(6, elementwise_affine=False), 5 * ELEMENTS),
    "group norm": (nn.GroupNorm(2, 4), (5 + 2) * ELEMENTS),
    "batch norm": (nn.BatchNorm2d(4), (5 + 2) * ELEMENTS),
    "batch norm with known statistics": (nn.BatchNorm2d(4).eval(), (2 + 2) * ELEMENTS),
    "max pool": (nn.MaxPool2d(3, stride=1), 2 * 4 * 4 * 4 * 3 * 3),
    "average pool": (Lambda(lambda _, x: functional.avg_pool2d(x, [2])), ELEMENTS),
    "adaptive pool with windows of two": (nn.AdaptiveAvgPool2d(4), 2 * 4 * 4 * 4 * 2 * 2),
}


@pytest.mark.parametrize(("model", "expected"), ELEMENTWISE.values(), ids=ELEMENTWISE)
def test_elementwise_flops(model, expected):
    graph = profile_graph(model, randn(2, 4, 6, 6))
    assert (graph.flops_elementwise, graph.measurement.flops) == (expected, 0)


def test_the_table():
    lines = [line.split() for line in str(profile_graph(Block(), randn(4, 32))).splitlines()]
    assert lines[0] == ["graph", "kind", "module", "forward", "backward", "elementwise"]
    assert ["down", "module", "down", "16.4", "kFLOP", "32.8", "kFLOP", "-"] in lines
    assert ["total", "32.8", "kFLOP", "49.2", "kFLOP", "384", "FLOP"] in lines


def test_the_table_of_a_large_graph_has_its_costliest_nodes():
    model = nn.Sequential(*(nn.ReLU() for _ in range(30)), nn.Linear(64, 64))
    text = str(profile_graph(model, randn(1, 64)))
    assert "8.2 kFLOP" in text.splitlines()[20]
    assert f"and {31 + 2 - 20} smaller ones in .nodes" in text
    assert max(map(len, text.splitlines())) <= 100
