"""The CUDA path, on a pretend GPU. test_real_gpu.py has the tests that need a real one."""

import inspect
from pathlib import Path

import pytest
import torch

from pytest_torchmem import MeasurementError, measure, measure_steps, notes
from pytest_torchmem.profilers.automatic import measure_automatically
from pytest_torchmem.torch_compat import profiler
from tests.support.mock_gpu import SEGMENT, MockGpu

CUBLAS = 32 * 2**20
A, B, C, W = 2**30, 2**31, 2**32, 2**33


@pytest.fixture
def gpu(monkeypatch):
    return MockGpu(monkeypatch)


def test_figures_count_requests_and_workspace_has_the_rest(gpu):
    with measure(flops=False) as step:
        host = torch.empty(7000, dtype=torch.uint8)
        gpu.run(gpu.allocate(A, 100), gpu.allocate(B, 2_000_000, slack=4096), gpu.free(A))
        gpu.run(gpu.allocate(A, 16))
    assert (step.device, step.peak, step.retained) == ("cuda:0", 100 + 2_000_000, 2_000_000 + 16)
    assert step.peak + step.workspace == gpu.most_allocated
    assert step.reserved == SEGMENT
    assert (step.devices["cpu"].peak, step.devices["cpu"].reserved) == (host.numel(), None)
    assert step.notes == (notes.CUDA_UNVERIFIED,)
    assert gpu.history is None


def test_cublas_is_workspace_whichever_block_comes_first(gpu):
    def multiply():
        result = gpu.allocate(A, CUBLAS)
        workspace = [] if W in gpu.blocks else [gpu.allocate(W, CUBLAS)]
        gpu.run(gpu.operator("aten::mm", result, *workspace), gpu.free(A))

    for _ in range(2):
        with measure(flops=False) as step:
            multiply()
        assert (step.peak, step.workspace, step.retained) == (CUBLAS, CUBLAS, 0)

    gpu.free(W)
    steady = measure_steps(multiply, warmup=0, flops=False)
    assert (steady.peak, steady.workspace, steady.leak) == (CUBLAS, CUBLAS, 0)


@pytest.mark.parametrize(
    ("name", "overload"), [("aten::mm", "out"), ("aten::addmm_", ""), ("aten::dot", "")]
)
def test_a_product_that_does_not_allocate_its_result_itself(gpu, name, overload):
    with measure(flops=False) as step:
        result = gpu.operator("aten::empty", gpu.allocate(A, 512))
        gpu.run(gpu.operator(name, result, gpu.allocate(W, CUBLAS), overload=overload))
    assert (step.peak, step.retained, step.workspace) == (512, 512, CUBLAS)


def test_a_tensor_may_take_the_address_of_a_cleared_workspace(gpu):
    with measure(flops=False) as step:
        gpu.run(gpu.operator("aten::addmm_", gpu.allocate(W, CUBLAS)))
        gpu.run(gpu.free(W), gpu.allocate(W, 1024), gpu.free(W), gpu.allocate(A, 512))
    assert (step.peak, step.retained) == (1024, 512)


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


def test_what_earlier_tests_left_is_reserved_but_not_the_peak(gpu):
    gpu.allocate(C, 3 * SEGMENT)
    with measure(flops=False) as step:
        gpu.run(gpu.free(C), gpu.allocate(A, 512))
    assert (step.peak, step.workspace, step.reserved) == (512, 0, 3 * SEGMENT)


def test_a_block_on_the_cpu_says_nothing_of_the_gpu(gpu):
    gpu.allocate(C, 100), gpu.allocate(B, 100)
    with measure() as step:
        torch.empty(8)
        gpu.run(gpu.free(C))
    assert (list(step.devices), step.peak, step.reserved, step.notes) == (["cpu"], 8 * 4, None, ())


def test_the_block_may_be_the_first_to_use_cuda(gpu):
    gpu.initialized = False
    with measure():
        assert gpu.history is None
    with measure(flops=False) as step:
        gpu.initialize()
        gpu.run(gpu.allocate(A, 100))
    assert (step.peak, step.notes, gpu.history) == (100, (notes.CUDA_UNVERIFIED,), None)


def test_the_users_own_history_is_read_and_left_alone(gpu):
    gpu.record_history(True)
    gpu.allocate(A, 300), gpu.free(A)
    with measure(flops=False) as step:
        gpu.run(gpu.allocate(A, 100))
    assert (step.peak, len(gpu.history)) == (100, 3)


def test_without_the_history_blocks_count_whole_and_a_note_says_so(gpu):
    with measure(flops=False) as step:
        gpu.record_history(False)
        gpu.run(gpu.allocate(A, 100))
    assert (step.peak, step.notes) == (512, (notes.CUDA_UNVERIFIED, notes.CUDA_HISTORY_OFF))


def test_backward_stays_on_the_calling_thread_for_the_block_only(gpu):
    with measure():
        inside = torch.autograd.is_multithreading_enabled()
    assert (inside, torch.autograd.is_multithreading_enabled()) == (False, True)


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


def test_products_allocate_their_results_where_we_expect():
    """The same generated code allocates them on the CPU and on CUDA."""
    x, out = torch.ones(4, 4), torch.ones(4, 4)
    profiler.start(shapes=True)
    kept = torch.mm(x, x), torch.addmm(x, x, x), torch.mm(x, x, out=out)
    roots = profiler.stop().experimental_event_tree()
    direct = [
        [c.extra_fields.ptr for c in root.children if c.name == profiler.ALLOCATION_NAME]
        for root in roots
    ]
    assert direct == [[kept[0].data_ptr()], [kept[1].data_ptr()], []]
    assert [root.overload_name for root in roots] == ["", "", "out"]
    assert roots[0].children[0].extra_fields.total_reserved == 0


def test_the_private_parts_of_torch_cuda_exist():
    arguments = inspect.signature(torch.cuda.memory._record_memory_history).parameters
    assert {"enabled", "context", "stacks", "max_entries"} <= arguments.keys()
    assert callable(torch.cuda._lazy_call)
    for key in ("device_traces", "total_size", "requested_size", "active_allocated", "addr"):
        assert key in torch.cuda.memory._snapshot.__doc__
    assert "_cuda_isHistoryEnabled" in Path(torch.__file__).with_name("_C").joinpath(
        "__init__.pyi"
    ).read_text("utf-8")
