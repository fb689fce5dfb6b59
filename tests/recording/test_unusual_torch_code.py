"""Features of torch that break other ways of watching it."""

import copy

import pytest
import torch
from torch import func, nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_torchmem import measure, measure_steps, notes
from tests.support.allocator import allocator_peak
from tests.support.sizes import F32
from tests.support.workloads import feed_forward, training

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

ROWS, INPUTS, OUTPUTS = 8, 64, 32
PRODUCT = 2 * ROWS * INPUTS * OUTPUTS


class Tagged(torch.Tensor):
    """A subclass at the level of ``__torch_function__``."""


class PassingOn(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def linear():
    return nn.Linear(INPUTS, OUTPUTS, bias=False), torch.randn(ROWS, INPUTS)


def gradient_penalty():
    def loss(model, batch):
        (gradient,) = torch.autograd.grad(model(batch).sum(), batch, create_graph=True)
        return gradient.square().sum()

    return training(feed_forward(), torch.randn(64, 96, requires_grad=True), loss=loss)


def scripted():
    step, tracked = training(torch.jit.script(feed_forward()), torch.randn(64, 96))
    for _ in range(3):  # TorchScript settles on a plan in its first runs.
        step()
    return step, tracked


def lazy():
    model, batch = nn.Sequential(nn.LazyLinear(64), nn.LazyBatchNorm1d()), torch.randn(32, 96)
    return lambda: model(batch).sum().backward(), (model, batch)


def function_subclass():
    return training(feed_forward(), torch.randn(64, 96).as_subclass(Tagged))


def wrapper_subclass():
    return training(feed_forward(), TwoTensor(torch.randn(64, 96), torch.randn(64, 96)), loss=first)


def first(model, batch):
    with torch.no_grad():
        features = model(batch).a
    return model(features).sum()


def transformed(transform):
    def build():
        model, batch = feed_forward(), torch.randn(16, 96)
        weights = {name: weight.detach() for name, weight in model.named_parameters()}

        def loss(weights, x):
            return func.functional_call(model, weights, x).square().sum()

        return lambda: transform(loss, weights, batch), (model, batch)

    return build


TRANSFORMS = {
    "grad": transformed(lambda loss, w, x: func.grad(loss)(w, x)),
    "vmap of grad": transformed(lambda loss, w, x: func.vmap(func.grad(loss), (None, 0))(w, x)),
    "jvp": transformed(lambda loss, w, x: func.jvp(lambda x: loss(w, x), (x,), (x,))),
    "hessian": transformed(lambda loss, w, x: func.hessian(loss, 1)(w, x[0])),
    "functionalize": transformed(lambda loss, w, x: func.functionalize(loss)(w, x)),
}


def measured(build, **options):
    torch.manual_seed(0)
    step, tracked = build()
    with measure(tracked, **options) as result:
        step()
    return result


@pytest.mark.parametrize(
    "build", [gradient_penalty, scripted, lazy, function_subclass, wrapper_subclass]
)
def test_the_peak_is_the_allocators(build, capfd):
    step = measured(build)
    assert (step.notes, tuple(capfd.readouterr())) == ((), ("", ""))
    assert step.peak + step.workspace == allocator_peak(build)


@pytest.mark.parametrize("build", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_is_exact_without_flops_and_noted_with_them(build):
    exact = measured(build, flops=False)
    assert (exact.peak + exact.workspace, exact.notes) == (allocator_peak(build), ())
    assert notes.KEPT_ALIVE in measured(build).notes


def test_double_backward_counts_both_passes():
    model, batch = linear()
    batch.requires_grad_()
    with measure() as step:
        (gradient,) = torch.autograd.grad(model(batch).sum(), batch, create_graph=True)
        gradient.square().sum().backward()
    assert (step.flops_forward, step.flops_backward) == (PRODUCT, 2 * PRODUCT)
    assert step.layers[""].flops_backward == 2 * PRODUCT
    assert step.gradients == INPUTS * OUTPUTS * F32


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_has_weights_and_flops(how):
    layer, batch = linear()
    model = nn.Sequential(layer, nn.Tanh())
    model = torch.jit.script(model) if how == "script" else torch.jit.trace(model, batch)
    step = measure_steps(lambda: model(batch).sum().backward(), warmup=3)
    assert step.weights == step.gradients == step.layers["0"].weights == INPUTS * OUTPUTS * F32
    assert (step.flops_forward, step.flops_backward) == (PRODUCT, PRODUCT)


def test_scripting_tracing_and_exporting_inside_the_block_give_the_same_programs():
    model, batch = linear()
    plain = (
        torch.jit.trace(model, batch).code,
        torch.export.export(model, (batch,)).graph_module.code,
    )
    with measure():
        traced, exported = torch.jit.trace(model, batch), torch.export.export(model, (batch,))
        assert torch.equal(torch.jit.script(model)(batch), model(batch))
        assert torch.fx.symbolic_trace(model)(batch).shape == (ROWS, OUTPUTS)
    assert (traced.code, exported.graph_module.code) == plain


def test_a_wrapper_subclass_counts_what_is_inside():
    model, batch = linear()
    model.weight = nn.Parameter(TwoTensor(model.weight.detach(), model.weight.detach().clone()))
    with measure() as step:
        model(batch)
    assert (step.weights, step.flops) == (2 * INPUTS * OUTPUTS * F32, 2 * PRODUCT)


def test_a_dispatch_mode_of_the_users_does_not_double_the_count():
    model, batch = linear()
    with measure() as step, PassingOn():
        model(batch).sum().backward()
    assert step.flops == 2 * PRODUCT


def test_a_model_can_be_copied_converted_and_saved_inside_the_block(tmp_path):
    model, batch = linear()
    with measure(model) as step:
        torch.save(model, tmp_path / "model.pt")
        twin = copy.deepcopy(model).double()
        twin(batch.double())
    assert step.weights == INPUTS * OUTPUTS * (F32 + 8)
