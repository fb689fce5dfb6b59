"""Recording CUDA memory, on a real or a virtual GPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_torchmem import measure, measure_steps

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
