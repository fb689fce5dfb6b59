"""``torchmem run --world-size`` on scripts that are written for torchrun."""

import pytest

from tests.support.programs import run_script

pytestmark = pytest.mark.cuda(virtual=True)

RANKS, WIDTH, BATCH = 4, 1024, 8
WEIGHTS = 2 * WIDTH * WIDTH * 4
SCRIPT = f"""
    import os
    device = f"cuda:{{os.environ['LOCAL_RANK']}}"

    import torch
    from torch import distributed as dist, nn

    dist.init_process_group("nccl", device_id=torch.device(device))
    model = nn.Sequential(*(nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range(2))).to(device)
    PARALLELIZE
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        optimizer.zero_grad()
        model(torch.ones({BATCH}, {WIDTH}, device=device)).sum().backward()
        optimizer.step()
"""
FSDP = "from torch.distributed import fsdp; "
TENSOR_PARALLEL = (
    "from torch.distributed.tensor import init_device_mesh, parallel as tp; "
    "plan = {'0': tp.ColwiseParallel(), '1': tp.RowwiseParallel()}; "
    f"tp.parallelize_module(model, init_device_mesh('cuda', ({RANKS},)), plan)"
)
SHARD = WEIGHTS // RANKS
# The line that parallelizes the model, a rank's weights, and what it hands over in a step.
CASES = {
    "ddp": ("model = nn.parallel.DistributedDataParallel(model)", WEIGHTS, WEIGHTS),
    "fsdp1": (f"{FSDP}model = fsdp.FullyShardedDataParallel(model)", SHARD, SHARD + WEIGHTS),
    "fsdp2": (f"{FSDP}fsdp.fully_shard(model)", SHARD, SHARD + WEIGHTS),
    "tensor": (TENSOR_PARALLEL, SHARD, BATCH * WIDTH * 4),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rank_holds_its_share_and_sends_the_rest(tmp_path, name):
    line, weights, communication = CASES[name]
    script = SCRIPT.replace("PARALLELIZE", line)
    ran = run_script(tmp_path, script, options=("--world-size", RANKS))
    assert ran.status == 0, ran.stderr
    assert (ran.figures["weights"], ran.figures["communication"]) == (weights, communication)
    assert "made-up-value" not in ran.note_codes
