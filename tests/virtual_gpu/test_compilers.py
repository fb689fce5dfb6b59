"""Inductor and Triton make no machine code, time nothing, and leave a real GPU's caches alone."""

import os
from pathlib import Path

import pytest
import torch

from pytest_torchmem import measure

pytestmark = pytest.mark.cuda
MIB = 2**20


@pytest.fixture(autouse=True)
def caches_of_a_real_gpu(tmp_path, monkeypatch):
    """They get nothing but Triton's own extension module, which is the same for any GPU."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    torch.compiler.reset()
    yield
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".so"}


@pytest.fixture
def cold():
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@pytest.fixture
def tl():
    """Triton looks up the names in a kernel among the globals of its module."""
    globals()["tl"] = pytest.importorskip("triton.language")
    return globals()["tl"]


def most_allocated(function, *arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*arguments)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.usefixtures("cold")
@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs"])
def test_a_cold_cache_allocates_only_what_the_fused_code_does(mode, tmp_path):
    # Inductor would time a padded product for the odd size, and several kernels for the rest.
    left, right = torch.ones(4096, 4097).half().cuda(), torch.ones(4097, 4096).half().cuda()
    left @ right  # For cuBLAS's workspace.
    compiled = torch.compile(lambda a, b: (a @ b).sin().cos() + (b.new_ones(4096) + 1), mode=mode)
    torch.compile(torch.sin, backend="eager")(left)  # Dynamo allocates once, whatever is cached.
    small = torch.cuda.memory_stats()["allocation.small_pool.allocated"]
    assert most_allocated(compiled, left, right) == 4096 * 4096 * 2
    assert torch.cuda.memory_stats()["allocation.small_pool.allocated"] == small
    assert not Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).is_relative_to(tmp_path)


@pytest.mark.usefixtures("cold")
def test_a_compiled_optimizer_needs_no_temporaries():
    weight = torch.nn.Parameter(torch.ones(MIB, device="cuda"))
    weight.grad = torch.ones_like(weight)
    step = torch.compile(torch.optim.Adam([weight]).step)
    with measure() as first:
        step()
    assert first.peak // MIB == 4 * 4  # The weight, its gradient and two moments.


@pytest.mark.usefixtures("cold")
def test_attention_that_is_written_out_is_still_fused():
    def attend(query, key, value):
        return (query @ key.transpose(-2, -1) / 8.0).softmax(-1) @ value

    tensors = [torch.ones(2, 2, 4096, 64, device="cuda").half() for _ in range(3)]
    assert most_allocated(torch.compile(attend), *tensors) // MIB == 2 * 2 * 4096 * 64 * 2 // MIB


def test_cuda_graphs_replay_without_allocating():
    compiled = torch.compile(lambda x: x.sin().cos(), mode="reduce-overhead")
    x = torch.ones(MIB, device="cuda")
    assert [most_allocated(compiled, x) // MIB for _ in range(3)][::2] == [4, 0]


@pytest.mark.usefixtures("cold")
def test_flex_attention_holds_no_scores():
    from torch.nn.attention.flex_attention import flex_attention

    query, key, value = (torch.ones(1, 1, 4096, 64, device="cuda") for _ in range(3))
    compiled = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs")
    assert most_allocated(compiled, query, key, value) // MIB == 4096 * 64 * 4 // MIB


def test_the_autotuner_takes_the_first_config_that_compiles(tl):
    import triton

    configs = [triton.Config({"block": size}) for size in (16, 32, 64)]

    @triton.autotune(configs, key=[], restore_value=["target"], cache_results=True)
    @triton.jit
    def fill(target, block: tl.constexpr):
        tl.static_assert(block > 16)
        tl.store(target + tl.arange(0, block), 1.0)

    assert most_allocated(fill[(1,)], torch.zeros(MIB, device="cuda")) == 0
    assert fill.best_config is configs[1]


def test_a_mistake_in_a_kernel_still_raises(tl):
    import triton

    @triton.jit
    def wrong(target):
        tl.store(target + tl.arange(0, 3), 1.0)

    with pytest.raises(triton.CompilationError, match="power of 2"):
        wrong[(1,)](torch.zeros(4, device="cuda"))


def test_a_kernel_is_compiled_for_a_program_that_asks_about_it(tl, monkeypatch, tmp_path_factory):
    import triton

    @triton.jit
    def fill(target):
        tl.store(target, 1.0)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("real")))
    assert "st.global" in fill[(1,)](torch.zeros(4, device="cuda")).asm["ptx"]
