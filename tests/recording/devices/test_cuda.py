"""What the CUDA path does in cases that a virtual GPU cannot produce, with hand-made events."""

import inspect
from pathlib import Path

import pytest
import torch

from pytest_torchmem import MeasurementError, measure, notes
from pytest_torchmem.profilers.automatic import measure_automatically
from pytest_torchmem.torch_compat import profiler
from tests.support.mock_gpu import MockGpu

CUBLAS = 32 * 2**20
A, B, W = 2**30, 2**31, 2**32


@pytest.fixture
def gpu(monkeypatch):
    return MockGpu(monkeypatch)


def test_what_may_be_a_workspace_gets_a_note(gpu):
    with measure(flops=False) as step:
        gpu.run(gpu.operator("aten::linalg_lu_solve", gpu.allocate(W, CUBLAS)))
    assert step.retained == CUBLAS
    assert notes.CUBLAS_WORKSPACE.format(operator="aten::linalg_lu_solve") in step.notes


def test_what_a_kernel_frees_is_workspace(gpu):
    with measure(flops=False) as step:
        result, workspace = gpu.allocate(A, 1000), gpu.allocate(B, 5000)
        gpu.run(gpu.operator("aten::cudnn_convolution", result, workspace, gpu.free(B)))
    assert (step.peak, step.workspace) == (1000, 1024 + 5120 - 1000)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("get_allocator_backend", lambda: "cudaMallocAsync", "Only the native caching allocator"),
        ("blocks", None, "CUDA's allocator could not be read"),
    ],
)
def test_an_allocator_that_cannot_be_read_is_an_error(gpu, name, value, message):
    setattr(gpu, name, value)
    with pytest.raises(MeasurementError, match=message), measure():
        pass
    assert not profiler.is_in_use()


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_allocating_on_another_accelerator_is_an_error(gpu, device):
    with pytest.raises(MeasurementError, match=f"the device '{device}'"), measure():
        gpu.run(gpu.allocate(A, 100, device=device))
    with measure_automatically() as watched:
        gpu.run(gpu.allocate(B, 100, device=device))
    assert watched.measurement is None
    assert f"the device '{device}'" in watched.reason


class OnXla(torch.Tensor):
    """Like a device whose allocator reports nothing."""

    def __new__(cls):
        return cls._make_wrapper_subclass(cls, (4, 4), device="xla")

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return cls()


def test_tracking_or_multiplying_on_a_silent_device_is_an_error():
    x = OnXla()
    with pytest.raises(MeasurementError, match="the device 'xla'"), measure(x):
        pass
    with pytest.raises(MeasurementError, match="the device 'xla'"), measure():
        torch.mm(x, x)


def test_any_operator_on_a_silent_device_is_an_error():
    x = OnXla()
    with pytest.raises(MeasurementError, match="the device 'xla'"), measure():
        x.exp()


def test_mps_is_refused_by_its_counters_where_no_operator_shows_it(monkeypatch):
    used = [1024]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for counter in ("current_allocated_memory", "driver_allocated_memory"):
        monkeypatch.setattr(torch.mps, counter, lambda: used[0])
    with measure(flops=False):
        used[0] = 0
    with pytest.raises(MeasurementError, match="the device 'mps'"), measure(flops=False):
        used[0] = 512


def test_the_private_parts_of_torch_cuda_exist():
    arguments = inspect.signature(torch.cuda.memory._record_memory_history).parameters
    assert {"enabled", "context", "stacks", "max_entries"} <= arguments.keys()
    assert callable(torch.cuda._lazy_call)
    for key in ("device_traces", "total_size", "requested_size", "active_allocated", "addr"):
        assert key in torch.cuda.memory._snapshot.__doc__
    assert "_cuda_isHistoryEnabled" in Path(torch.__file__).with_name("_C").joinpath(
        "__init__.pyi"
    ).read_text("utf-8")
