"""``profile_graph`` with the user's FLOP rules, operators without one, and collectives."""

import pytest
import torch
from torch import distributed, nn, randn
from torch.distributed import _functional_collectives
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

from pytest_torchmem import MeasurementError, profile_graph
from tests.support.graphs import Lambda, flops_of, measure_for_real, mlp
from tests.support.sizes import F32

LINEAR = 2 * 4 * 8 * 8


@torch.library.custom_op("graph_tests::scan", mutates_args=())
def scan(x: torch.Tensor, steps: int = 3) -> torch.Tensor:
    return x.cumsum(0)


scan.register_fake(lambda x, steps=3: torch.empty_like(x))
scan.register_autograd(lambda context, gradient: (gradient, None))


@torch.library.custom_op("graph_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x @ x.T @ x).round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def shift(x, by=3):
    return x + by


def after_a_layer(function):
    return Lambda(lambda self, x: function(self.layer(x)), layer=nn.Linear(8, 8))


RULES = {
    "operator": (scan, scan, lambda x, steps: (x.numel() * steps, 7)),
    "function": (shift, shift, lambda x, by: (x.numel() * by, 7)),
    "Function": (StraightThrough, StraightThrough.apply, lambda x: (x.numel() * 3, 7)),
    "built-in": (torch.sigmoid, torch.sigmoid, lambda x: (x.numel() * 3, 7)),
    "composite": (torch.square, torch.square, lambda x: (x.numel() * 3, 7)),
}


@pytest.mark.parametrize(("target", "function", "rule"), RULES.values(), ids=RULES)
def test_a_rule_replaces_what_runs_inside(torchmem, target, function, rule):
    torchmem.register_flops(target)(rule)
    model, x = after_a_layer(function), randn(4, 8)
    graph = profile_graph(model, x)
    assert [flops_of(node) for node in graph.nodes if any(flops_of(node))] == [
        (LINEAR, LINEAR),
        (4 * 8 * 3, 7),
    ]
    assert (graph.flops_elementwise, graph.measurement.uncounted) == (0, ())
    assert flops_of(graph) == flops_of(measure_for_real(model, x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_rule_reaches_calls_inside_torch(torchmem, mode):
    torchmem.register_flops(functional.scaled_dot_product_attention)(lambda *_, **__: 1)
    x = randn(4, 8)
    with mode():
        graph = profile_graph(nn.MultiheadAttention(8, 2), x, x, x, kwargs={"need_weights": False})
    assert graph.flops_forward == 4 * LINEAR + 1


def test_a_custom_gradient_is_followed():
    graph = profile_graph(after_a_layer(StraightThrough.apply), randn(4, 8))
    assert flops_of(graph) == (LINEAR + 2 * 2 * 4 * 8 * 4, LINEAR)


@pytest.mark.parametrize(
    ("function", "name"), [(scan, "graph_tests::scan"), (torch.fft.fft, "fft")]
)
def test_heavy_operators_without_a_rule_are_named(function, name):
    found = profile_graph(after_a_layer(function), randn(4, 8)).measurement
    assert name in found.uncounted[0]
    assert any(name in note for note in found.notes)


def test_an_operator_that_cannot_tell_its_shapes():
    with pytest.raises(MeasurementError, match=r"(?s)graph_tests::opaque.*use measure"):
        profile_graph(Lambda(lambda _, x: opaque(x)), randn(4))


@pytest.fixture
def four_ranks():
    distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield
    distributed.destroy_process_group()


def all_reduce(x):
    distributed.all_reduce(x)
    return x


def all_gather(x):
    parts = [torch.empty_like(x) for _ in range(4)]
    distributed.all_gather(parts, x)
    return parts


def functional_all_reduce(x):
    return _functional_collectives.all_reduce(x, "sum", distributed.group.WORLD) + 1


@pytest.mark.parametrize("collective", [all_reduce, all_gather, functional_all_reduce])
def test_collectives(four_ranks, collective):
    with torch.no_grad():
        graph = profile_graph(after_a_layer(collective), randn(4, 8))
    sent = [node.communication for node in graph.nodes if node.communication is not None]
    assert sent == [graph.measurement.communication] == [4 * 8 * F32]
    assert not graph.measurement.uncounted
    assert "sent" in str(graph)


def test_a_collective_in_the_backward_pass(four_ranks):
    class SumGradients(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: all_reduce(gradient.contiguous()))

    graph = profile_graph(after_a_layer(SumGradients.apply), randn(4, 8))
    sent = {node.name: node.communication for node in graph.nodes if node.communication}
    assert sent == {"clone": 4 * 8 * F32}


def test_a_data_parallel_wrapper_is_refused(four_ranks):
    with pytest.raises(MeasurementError, match="before wrapping"):
        profile_graph(nn.parallel.DistributedDataParallel(mlp()), randn(4, 32))
