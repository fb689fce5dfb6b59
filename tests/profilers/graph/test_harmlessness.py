"""``profile_graph`` leaves no trace, and says clearly what it cannot do."""

import copy
import functools
import gc
import logging
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn, randn
from torch.utils.checkpoint import checkpoint

from pytest_torchmem import MeasurementError, measure, profile_graph
from tests.support.graphs import Lambda, flops_of, mlp
from tests.support.sizes import F32


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.LSTM(8, 8))
        self.register_buffer("steps", torch.zeros(()))
        self.seen = torch.zeros(8)
        self.cache = SimpleNamespace(items=[], count=0)

    def forward(self, x, fail):
        self.steps += 1
        self.seen.add_(1)
        self.last = x.relu_() + torch.ones(8) * random.random()
        self.cache.items.append(x)
        self.cache.count += 1
        output = self.layers(self.last)
        self.eval()
        if fail:
            raise KeyError("oops")
        return output


@pytest.mark.parametrize("fail", [False, True])
def test_the_model_and_the_process_are_as_before(fail):
    model, x = Stateful(), randn(4, 8)
    parameters, attributes = list(model.parameters()), dict(vars(model))
    parameters[0].grad = torch.ones(8, 8)
    values = copy.deepcopy([model.state_dict(), model.seen, x, parameters[0].grad])
    process = torch.get_rng_state().tolist(), random.getstate(), sys.gettrace(), gc.isenabled()
    if fail:
        with pytest.raises(MeasurementError, match="KeyError: 'oops'"):
            profile_graph(model, x, fail)
    else:
        assert profile_graph(model, x, fail).flops_backward > 0
    now = torch.get_rng_state().tolist(), random.getstate(), sys.gettrace(), gc.isenabled()
    assert now == process
    torch.testing.assert_close([model.state_dict(), model.seen, x, parameters[0].grad], values)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [parameter.grad for parameter in parameters[1:]] == [None] * 7
    assert {k: id(v) for k, v in vars(model).items()} == {k: id(v) for k, v in attributes.items()}
    assert vars(model.cache) == {"items": [], "count": 0}
    assert all(module.training for module in model.modules())
    assert type(model(x, False)[0]) is torch.Tensor


def test_tracing_leaves_no_constants_on_the_model():
    model = Lambda(lambda _, x: x + torch.ones(4))
    before = set(dir(model))
    profile_graph(model, randn(4))
    assert set(dir(model)) == before


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_tensors_outside_the_model_get_no_gradient(reentrant):
    weight = randn(8, 8, requires_grad=True)

    def function(_, x):
        if reentrant is None:
            return x @ weight
        return checkpoint(lambda x: x @ weight, x, use_reentrant=reentrant)

    graph = profile_graph(Lambda(function), randn(4, 8, requires_grad=True))
    assert graph.flops_backward == (3 if reentrant else 2) * 2 * 4 * 8 * 8
    assert weight.grad is None


def test_an_input_keeps_its_history_and_may_be_changed_in_place():
    leaf = randn(4, requires_grad=True)
    x = leaf.exp()
    profile_graph(nn.ReLU(inplace=True), x)
    x.sum().backward()
    torch.testing.assert_close(leaf.grad, leaf.exp())


def test_a_memoized_function_keeps_no_tensor_without_data():
    positions, untouched = functools.lru_cache(torch.arange), functools.lru_cache(torch.ones)
    kept = untouched(2)
    graph = profile_graph(Lambda(lambda _, x: x + positions(len(x))), randn(3))
    assert positions(3).tolist() == [0, 1, 2]
    assert untouched(2) is kept
    assert not any("still held" in note for note in graph.measurement.notes)


def test_a_hook_runs_once_and_what_it_keeps_is_noted():
    model, outputs = mlp(), []
    model[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    graph = profile_graph(model, randn(4, 32))
    assert [output.shape for output in outputs] == [(4, 64)]
    assert any("still held" in note for note in graph.measurement.notes)


def test_a_compiled_model_is_followed_and_still_compiles():
    compiled_graphs = []
    model = torch.compile(mlp(), backend=lambda graph, _: compiled_graphs.append(graph) or graph)
    assert profile_graph(model, randn(4, 32)).flops_forward == 2 * 4 * 64 * (32 + 8)
    assert not compiled_graphs
    model(randn(4, 32))
    assert len(compiled_graphs) == 1


def test_nothing_is_printed_logged_or_warned(capfd, recwarn):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(handler)
    try:
        profile_graph(Stateful(), randn(4, 8), False)
        with pytest.raises(MeasurementError):
            profile_graph(mlp(), randn(4, 5))
    finally:
        logger.removeHandler(handler)
    assert (*capfd.readouterr(), records, recwarn.list) == ("", "", [], [])


def branch(_, x):
    return x if x.sum() > 0 else -x


def select(_, x):
    return x[x > 0]


@pytest.mark.parametrize("function", [branch, select])
def test_dependence_on_data_names_its_line(function):
    with pytest.raises(MeasurementError) as caught:
        profile_graph(Lambda(function), randn(4))
    line = function.__code__.co_firstlineno + 1
    caught.match(rf"(?s)needs their values.*test_harmlessness.py:{line}  return x.*use measure")


def test_dependence_on_data_in_a_graph_module_names_its_node():
    with pytest.raises(MeasurementError, match=r"(?s)in node getitem.*use measure"):
        profile_graph(fx.symbolic_trace(Lambda(select)), randn(4))


def test_lazy_layers_are_refused_and_stay_lazy():
    model = nn.LazyLinear(4)
    with pytest.raises(MeasurementError, match="call it once first"):
        profile_graph(model, randn(1, 8))
    assert model.has_uninitialized_params()


def test_inside_a_measured_block_neither_disturbs_the_other():
    model, other, x = mlp(), mlp().append(nn.Linear(8, 8)), randn(4, 32)
    alone = profile_graph(other, x)
    with measure() as step:
        graph = profile_graph(other, x)
        model(x)
    assert (graph.measurement.peak, flops_of(graph)) == (alone.measurement.peak, flops_of(alone))
    assert graph.measurement.notes == alone.measurement.notes
    assert flops_of(step) == (2 * 4 * 64 * (32 + 8), 0)
    assert (step.weights, step.notes) == ((33 * 64 + 65 * 8) * F32, ())
    assert step.peak == step.weights + 4 * (2 * 64 + 8) * F32


def test_wrong_arguments():
    with pytest.raises(TypeError, match=r"nn\.Module first, not a function"):
        profile_graph(branch, randn(4))
    with pytest.raises(TypeError, match=r"Pass its \.module\(\)"):
        profile_graph(torch.export.export(nn.ReLU(), (randn(4),)), randn(4))
    with pytest.raises(TypeError, match="kwargs must map"):
        profile_graph(mlp(), kwargs=[randn(4, 32)])
    with pytest.raises(ValueError, match="name"):
        profile_graph(mlp(), randn(4, 32), name="")
