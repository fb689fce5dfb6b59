"""``torch.compile`` stays compiled, and its real memory is what is measured."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from pytest_torchmem import measure, measure_steps
from tests.support.sizes import F32, MiB, about


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


@pytest.mark.sweep  # It compiles C++.
def test_a_fused_chain_needs_one_gradient_cold_and_warm():
    function = torch.compile(lambda x: x.sin().cos().exp().tanh().sum(), fullgraph=True)
    x = torch.randn(1024, 1024, requires_grad=True)
    for cold in (True, False):
        x.grad = None
        with measure() as step:
            function(x).backward()
        assert step.peak == about(4 * MiB)
        assert any("compiled inside the block" in note for note in step.notes) == cold
    with torch.compiler.set_stance("fail_on_recompile"):
        function(x).backward()
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_model_compiles_once_and_whole_and_the_compilers_products_are_left_out(backend):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16))
    compiled, batch = torch.compile(model, backend=backend, fullgraph=True), torch.ones(8, 32)
    with measure(model) as cold:
        compiled(batch).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(batch).sum().backward()
        warm = measure_steps(lambda: compiled(batch).sum().backward(), model)
    for step in (cold, warm):
        assert step.flops == 2 * 8 * (2 * 32 * 64 + 3 * 64 * 16)
        assert step.activations == about(2 * 8 * 64 * F32)
        assert step.layers["0"].weights == 33 * 64 * F32
    assert warm.notes == ()
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("compiler", [torch.jit.script, torch.compile(backend="aot_eager")])
def test_a_compiled_part_is_charged_with_its_own_backward_pass(compiler):
    part = compiler(nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 16)))
    model, batch = nn.Sequential(nn.Linear(32, 32), part), torch.ones(8, 32)
    step = measure_steps(lambda: model(batch).sum().backward(), warmup=3, steps=1)
    assert step.layers["0"].flops_backward == 2 * 8 * 32 * 32
    assert step.layers["1"].flops_backward == 2 * 2 * 8 * (32 * 16 + 16 * 16)
