"""GPUs, and whether a step fits them."""

import pickle

import pytest
import torch
from torch import nn

from pytest_torchmem import Gpu, MeasurementError, measure, measure_steps, notes, simulate
from pytest_torchmem.gpus import CONTEXT, find_gpu
from tests.support.sizes import F32, MiB

GiB = 2**30
SMALL = Gpu("small", CONTEXT + GiB)


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" A100 80GB ", "a100-80gb"),
        ("H100", "h100-80gb"),
        ("Tesla T4", "t4"),
        ("t4-16gb", "t4"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("CUDA", "cuda"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("Tesla V100-PCIE-32GB", "v100-32gb"),
        ("NVIDIA GeForce RTX 3090 Ti", "rtx-3090-ti"),
    ],
)
def test_a_gpu_as_people_write_it(typed, name):
    assert find_gpu(typed).name == name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate("a100"), "ambiguous: say 'a100-40gb' or 'a100-80gb'"),
        (lambda: simulate("h10-80gb"), "Did you mean 'h100-80gb'"),
        (lambda: simulate(80), "the name of a GPU"),
        (lambda: simulate(world_size=0), "1 or more"),
        (lambda: Gpu("mine", 24), "with a unit"),
        (lambda: Gpu("mine", "1,5 GB"), "ambiguous"),
        (lambda: Gpu("mine", "24 GiB", 8.6), "a pair"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_step_that_fits_shows_its_headroom():
    with simulate(SMALL):
        earlier = allocate(100 * MiB)
        with measure() as step:
            allocate(300 * MiB)
    assert (step.peak, step.reserved) == (300 * MiB, 300 * MiB + earlier.nbytes)
    assert (step.device, step.headroom, step.rss) == ("simulated:small", GiB - 400 * MiB, None)
    assert "624.0 MiB of headroom" in " ".join(str(step).split())


def test_cuda_has_no_limit():
    with simulate(), measure() as step:
        allocate(2**40)
    assert (step.reserved, step.headroom) == (2**40, None)


def test_a_step_that_does_not_fit_says_how_much_what_and_where():
    with simulate(SMALL):
        model = nn.Linear(8192, 8192, bias=False)
        with pytest.raises(torch.OutOfMemoryError) as failure, measure(model) as step:  # noqa: PT012
            first = allocate(512 * MiB)
            second = allocate(600 * MiB)
            third = allocate(680 * MiB)
        del first, second, third
        with measure() as smaller:
            allocate(512 * MiB)
    text = " ".join(str(failure.value).split())
    assert isinstance(failure.value, MeasurementError)
    for error in (failure.value, pickle.loads(pickle.dumps(failure.value))):
        assert (error.needed, error.available) == ((256 + 512 + 600 + 680) * MiB, GiB)
    assert "predicted out of memory on small: it needs 2.0 GiB, and 1.0 GiB is usable" in text
    assert "asking for 600.0 MiB tests/simulation/test_fit.py:" in text
    assert "return torch.empty(size" in text
    assert "weights 256.0 MiB" in text
    assert (step.headroom, smaller.headroom) == (-GiB, 256 * MiB)


def test_the_cache_is_emptied_before_giving_up():
    with simulate(SMALL), measure() as step:
        allocate(600 * MiB)
        allocate(800 * MiB)
    assert step.reserved == 800 * MiB


def test_a_step_that_outgrows_the_gpu_while_warming_up_fails():
    sizes = iter([2 * GiB, MiB, MiB, MiB])
    with simulate(SMALL), pytest.raises(MeasurementError, match=r"needs 2\.0 GiB"):
        measure_steps(lambda: allocate(next(sizes)))


def test_a_step_that_nobody_measures_must_fit_too():
    with pytest.raises(MeasurementError, match="ran out at aten::mm"), simulate(SMALL):
        torch.randn(32768, 8) @ torch.randn(8, 32768)


@pytest.mark.parametrize(("dtype", "fits"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_model_may_be_built_larger_than_it_is_run(dtype, fits):
    def run():
        with simulate(SMALL):
            model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(5)))
            with measure(model.to(dtype)) as step:
                pass
        return step

    if fits:
        step = run()
        assert step.weights == step.reserved == 5 * 8192 * 8192 * F32 // 2
        assert notes.SETUP_ON_HOST in step.notes
    else:
        with pytest.raises(MeasurementError, match=r"needs 1\.2 GiB"):
            run()


@pytest.mark.parametrize(("gpu", "workspace"), [("a100-40gb", 8_519_680), ("h100", 32 * MiB)])
def test_cublas_workspaces_are_no_part_of_any_gated_figure(gpu, workspace):
    with simulate(gpu):
        x = torch.randn(128, 128, requires_grad=True)
        step = measure_steps(lambda: torch.autograd.grad(x @ x, x, x), warmup=0)
    assert (step.workspace, step.leak, step.retained) == (2 * workspace, 0, 0)


@pytest.mark.parametrize(
    ("setting", "workspace"), [(":4096:8", 32 * MiB), (":16:8:1024:1", MiB + 16 * 8 * 1024)]
)
def test_cublas_workspaces_follow_the_environment(setting, workspace, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", setting)
    with simulate("a100-40gb"):
        x = torch.randn(128, 128, requires_grad=True)
        step = measure_steps(lambda: torch.autograd.grad(x @ x, x, x), warmup=0)
    assert step.workspace == 2 * workspace


@pytest.mark.parametrize(
    ("name", "multiprocessors", "has_bf16"),
    [("NVIDIA A100-SXM4-80GB", 108, True), ("Tesla T4", 40, False)],
)
def test_torch_cuda_describes_the_gpu(name, multiprocessors, has_bf16):
    with simulate(name):
        properties = torch.cuda.get_device_properties(0)
        assert torch.cuda.get_device_name() == properties.name == name
        assert properties.multi_processor_count == multiprocessors
        assert torch.cuda.is_bf16_supported()
        assert torch.cuda.is_bf16_supported(including_emulation=False) == has_bf16
        with pytest.raises(AttributeError, match="The virtual GPU"):
            _ = properties.clock_rate


def test_a_gpu_named_cpu_has_baselines_of_its_own():
    def device(gpu):
        with simulate(gpu), measure() as step:
            torch.empty(1)
        return step.device

    assert (device("cpu"), device(Gpu("cpu", None))) == ("simulated:cpu", "simulated:cpu-gpu")
