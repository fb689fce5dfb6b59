"""Recording CUDA memory, on a real or a virtual GPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_torchmem import measure, measure_steps, notes

pytestmark = pytest.mark.cuda

PARAMETERS = (256 * 512 + 512 + 512 * 128 + 128) * 4


def other_notes(step):
    return [note for note in step.notes if note.code not in ("cuda-unverified", "virtual-gpu")]


def mlp(device):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 128)).to(device)
    return model, torch.ones(64, 256, device=device)


def train(device, *, recompute=False):
    model, batch = mlp(device)
    with measure(model) as step:
        output = checkpoint(model, batch, use_reentrant=False) if recompute else model(batch)
        output.sum().backward()
    return step


@pytest.mark.parametrize("recompute", [False, True])
def test_a_step_has_the_cpus_figures(recompute):
    gpu, cpu = train("cuda", recompute=recompute), train("cpu", recompute=recompute)
    assert (gpu.device, other_notes(gpu)) == ("cuda:0", [])
    assert gpu.weights == gpu.gradients == PARAMETERS
    assert (gpu.flops_forward, gpu.flops_backward) == (cpu.flops_forward, cpu.flops_backward)
    assert gpu.layers["0"].flops_backward == cpu.layers["0"].flops_backward
    assert gpu.retained == cpu.retained == 64 * 128 * 4
    # Checkpointing keeps the generators' states, on the host in both cases.
    assert recompute or (gpu.peak, gpu.activations) == (cpu.peak, cpu.activations)


def test_host_and_gpu_are_kept_apart():
    with measure() as step:
        torch.ones(1001).cuda()[:3].clone()
    assert (step.peak, step.devices["cpu"].peak) == (1001 * 4 + 3 * 4, 1001 * 4)


def test_a_fresh_cublas_workspace_is_neither_peak_nor_leak():
    x = torch.ones(64, 64, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    step = measure_steps(lambda: nn.functional.linear(x, x, x[0]) @ x, warmup=0)
    assert (step.peak, step.retained, step.leak) == (2 * 64 * 64 * 4, 0, 0)
    assert step.workspace > 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_figures_count_requests_and_workspace_has_the_rounding():
    with measure() as step:
        host, first, _second = torch.empty(7000, dtype=torch.uint8), allocate(100), allocate(1000)
        del first
        _third = allocate(16)
    assert (step.device, step.peak, step.retained) == ("cuda:0", 100 + 1000, 1000 + 16)
    assert step.peak + step.workspace == 512 + 1024
    assert (step.devices["cpu"].peak, step.devices["cpu"].reserved) == (host.numel(), None)


@pytest.mark.parametrize(
    ("multiply", "result"),
    [
        (lambda x, out: x @ x, 64 * 64 * 4),
        (lambda x, out: torch.mm(x, x, out=out), 0),
        (lambda x, out: out.addmm_(x, x), 0),
        (lambda x, out: torch.dot(x[0], x[1]), 4),
    ],
)
def test_cublas_is_workspace_whichever_block_comes_first(multiply, result):
    x, out = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    first, second = (
        measure_steps(lambda: (allocate(512), multiply(x, out)), warmup=0, steps=1)
        for _ in range(2)
    )
    assert (first.peak, first.retained) == (second.peak, second.retained) == (512 + result, 0)
    assert first.workspace == second.workspace > 2**20


def test_a_tensor_may_take_the_address_of_a_cleared_workspace():
    x = torch.ones(64, 64, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    with measure() as step:
        x.clone().addmm_(x, x)
        torch._C._cuda_clearCublasWorkspaces()
        allocate(2**22)
        _kept = allocate(512)
    assert (step.peak, step.retained) == (2**22, 512)


def test_what_is_older_than_the_block_is_reserved_but_not_the_peak():
    older = allocate(2**28)
    with measure() as step:
        del older
        allocate(512)
    assert (step.peak, step.workspace) == (512, 0)
    assert step.reserved >= 2**28


def test_a_block_on_the_cpu_says_nothing_of_the_gpu():
    older = allocate(100)
    with measure() as step:
        torch.empty(8)
        del older
    assert (list(step.devices), step.peak, step.reserved, step.notes) == (["cpu"], 8 * 4, None, ())


def test_the_users_own_history_is_read_and_left_alone():
    torch.cuda.memory._record_memory_history()
    try:
        allocate(300)
        with measure() as step:
            allocate(100)
        history = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert step.peak == 100
    assert [entry["size"] for entry in history if entry["action"] == "alloc"] == [300, 100]


def test_without_the_history_blocks_count_whole_and_a_note_says_so():
    allocate(1)
    with measure() as step:
        torch.cuda.memory._record_memory_history(None)
        allocate(100)
    assert (step.peak, other_notes(step)) == (512, [notes.CUDA_HISTORY_OFF])


def test_backward_stays_on_the_calling_thread_for_the_block_only():
    before = torch.autograd.is_multithreading_enabled()
    with measure():
        inside = torch.autograd.is_multithreading_enabled()
    assert (inside, torch.autograd.is_multithreading_enabled()) == (False, before)


def test_the_users_counters_and_history_are_left_alone():
    torch.empty(2**26, device="cuda")
    most = torch.cuda.max_memory_allocated()
    with measure():
        torch.empty(8, device="cuda")
    assert torch.cuda.max_memory_allocated() == most
    assert not torch._C._cuda_isHistoryEnabled()


FRESH = """
import torch
from pytest_torchmem import measure

with measure():
    torch.ones(8)
assert not torch.cuda.is_initialized()
with measure() as step:
    x = torch.ones(1000, 1000, device="cuda", requires_grad=True)
    (x @ x).sum().backward()
assert step.peak + step.workspace == torch.cuda.max_memory_allocated(), step
assert step.reserved == torch.cuda.max_memory_reserved(), step
assert step.retained == 2 * 1000 * 1000 * 4, step
"""


def test_in_a_fresh_process_the_figures_add_up_to_torchs_own():
    subprocess.run([sys.executable, "-c", FRESH], check=True, timeout=300)
