"""``register_flops``."""

import pytest
import torch
from torch import nn
from torch.utils import flop_counter

from pytest_torchmem import MeasurementError, measure, register_flops
from pytest_torchmem.profilers.register_flops import temporary_rule_for
from tests.support.sizes import F32


@torch.library.custom_op("torchmem_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor, repeats: int = 2, mode: str = "fast") -> torch.Tensor:
    return torch.cat([x] * repeats)


opaque.register_autograd(lambda ctx, gradient: (gradient[:4] * 1, None, None))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x @ x.T

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient @ ctx.saved_tensors[0]


class SquareWithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x @ x.T

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    backward = Square.backward


def gram(x, *, scale=3):
    return x @ x.T * scale


@pytest.fixture
def x():
    return torch.ones(4, 8, requires_grad=True)


def test_a_custom_operator_without_a_rule_is_named_and_its_memory_counts(x):
    with measure() as step:
        opaque(x)
    assert step.uncounted == ("torchmem_tests::opaque",)
    assert step.peak == 2 * 4 * 8 * F32
    assert "register_flops" in step.notes[0]


@pytest.mark.parametrize(
    "target",
    [
        opaque,
        torch.ops.torchmem_tests.opaque,
        torch.ops.torchmem_tests.opaque.default,
        "torchmem_tests::opaque",
    ],
)
def test_an_operators_rule_gets_shapes_and_defaults(x, target):
    with temporary_rule_for(target):
        register_flops(target)(lambda x, repeats, mode: (x.numel() * repeats, len(mode)))
        with measure() as step:
            opaque(x, repeats=3).sum().backward()
    assert (step.flops_forward, step.flops_backward, step.uncounted) == (4 * 8 * 3, len("fast"), ())


@pytest.mark.parametrize(
    ("target", "call"),
    [(gram, gram), (Square, Square.apply), (SquareWithSetup.apply, SquareWithSetup.apply)],
)
@pytest.mark.parametrize(("result", "backward"), [((7, 11), 11), (7, None)])
def test_a_rule_replaces_what_runs_inside(x, target, call, result, backward):
    with temporary_rule_for(target):
        register_flops(target)(lambda x, **settings: result)
        with measure() as step:
            call(x).sum().backward()
    as_run = (2 if target is gram else 1) * 2 * 4 * 4 * 8
    assert (step.flops_forward, step.flops_backward) == (7, backward or as_run)


def test_a_rules_backward_figure_holds_with_a_hook_on_the_result(x):
    with temporary_rule_for(Square):
        register_flops(Square)(lambda x: (7, 11))
        with measure() as step:
            y = Square.apply(x)
            y.register_hook(torch.neg)
            y.sum().backward()
    assert step.flops_backward == 11


def test_a_rule_for_a_forward_method_is_charged_to_its_layer(x):
    model = nn.Sequential(nn.Softmax(1))
    with temporary_rule_for(nn.Softmax.forward):
        register_flops(nn.Softmax.forward)(lambda self, shape: 5 * shape[self.dim])
        with measure() as step:
            model(x)
    assert step.layers["0"].flops == 5 * 8


def test_a_rule_for_one_of_torchs_operators(x):
    with temporary_rule_for(torch.cumsum):
        register_flops(torch.cumsum)(lambda shape, dim, **settings: shape[dim])
        with measure() as step:
            x.cumsum(1)
    assert step.flops == 8


@pytest.mark.parametrize("rule", [lambda: 1, lambda x, scale: -1, lambda x, scale: "many"])
def test_a_broken_rule_is_an_error_that_names_it(x, rule):
    with temporary_rule_for(gram):
        register_flops(gram)(rule)
        with pytest.raises(MeasurementError, match="FLOP rule for gram"), measure():
            gram(x)


@pytest.mark.parametrize("target", ["mylib::missing", "mm", nn.Linear, 3])
def test_a_target_that_can_have_no_rule(target):
    with pytest.raises((TypeError, ValueError), match=r"no operator|cannot register"):
        register_flops(target)


@pytest.mark.parametrize("namespace", ["primitives", "fsdp_extras", "inductors", "profiler2"])
def test_a_namespace_that_starts_like_one_of_torchs_is_the_users(namespace, x):
    library = torch.library.Library(namespace, "DEF")
    library.define("mm(Tensor x) -> Tensor")
    library.impl("mm", torch.clone, "CPU")
    with measure() as step:
        getattr(torch.ops, namespace).mm(x.detach())
    assert step.uncounted == (f"{namespace}::mm",)


@pytest.fixture
def formulas(monkeypatch):
    monkeypatch.setattr(flop_counter, "flop_registry", dict(flop_counter.flop_registry))
    return flop_counter.register_flop_formula


@torch.library.custom_op("torchmem_tests::tile", mutates_args=())
def tile(x: torch.Tensor, times: int = 2) -> torch.Tensor:
    return (x @ x.T).repeat(times, 1)


@pytest.mark.parametrize(
    ("formula", "raw"),
    [
        (lambda x, times=2, out_shape=None: x[1] * times * out_shape[0], False),
        (lambda x, times=2, out_val=None: x.size(1) * times * len(out_val), True),
    ],
)
def test_a_formula_from_torchs_own_registry_is_used(formulas, formula, raw):
    formulas(torch.ops.torchmem_tests.tile, get_raw=raw)(formula)
    with measure() as step:
        tile(torch.ones(3, 5), times=7)
    assert (step.flops, step.uncounted) == (5 * 7 * 21, ())
    assert step.sources["flops"][0].operator == "torchmem_tests::tile"


def test_our_rule_comes_before_torchs_formula(formulas):
    formulas(torch.ops.torchmem_tests.tile)(lambda *args, **kwargs: 1)
    with temporary_rule_for(tile), measure() as step:
        register_flops(tile)(lambda *args: 2)
        tile(torch.ones(3, 5))
    assert step.flops == 2


def test_a_formula_that_fails_leaves_its_operator_uncounted(formulas):
    formulas(torch.ops.torchmem_tests.tile)(lambda: 1)
    with measure() as step:
        tile(torch.ones(3, 5))
    assert step.uncounted == ("torchmem_tests::tile",)


def test_a_formula_for_an_operator_that_cpp_calls(formulas):
    formulas(torch.ops.aten._fft_r2c)(lambda shape, *args, out_shape: 5 * shape.numel())
    with measure() as step:
        torch.fft.rfft(torch.ones(64))
    assert (step.flops, step.uncounted) == (5 * 64, ())
