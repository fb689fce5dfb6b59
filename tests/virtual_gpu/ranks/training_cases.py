"""Training as rank 0 of four. test_first_rank.py runs these in a child."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, parallel
from torch.nn.parallel import DistributedDataParallel

from pytest_torchmem import measure_steps
from pytest_torchmem.virtual_gpu.device import installed_device

RANKS, WIDTH, BATCH = 4, 1024, 8
LAYER = WIDTH * WIDTH * 4


@pytest.fixture(autouse=True, scope="module")
def group():
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=torch.device("cuda", 0))
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def nothing_made_up_is_read():
    yield
    assert not installed_device().made_up_reads


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
def model(device):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(2)))


def trained(model, *tracked, also=lambda batch: None):
    batch = torch.ones(BATCH, WIDTH, device=next(model.parameters()).device)

    def step():
        model.zero_grad()
        also(batch)
        model(batch).sum().backward()

    return measure_steps(step, model, *tracked, warmup=2)


@pytest.mark.parametrize(
    ("backend", "device"), [("nccl", "cuda"), ("gloo", "cuda"), ("gloo", "cpu")]
)
def test_ddp_reduces_once_for_accumulated_gradients(model, backend):
    group = dist.new_group(backend=backend)
    model = DistributedDataParallel(model, process_group=group)

    def accumulate(batch):
        with model.no_sync():
            model(batch).sum().backward()

    step = trained(model, also=accumulate)
    assert (step.weights, step.communication) == (2 * LAYER, 2 * LAYER)


def test_sync_batch_norm_gathers_its_statistics(model):
    model.append(nn.SyncBatchNorm(WIDTH, affine=False, device="cuda"))
    step = trained(DistributedDataParallel(model, broadcast_buffers=False))
    # Forward: the mean, the deviation and the count. Backward: two sums.
    assert step.communication == 2 * LAYER + (2 * WIDTH + 1) * 4 + 2 * WIDTH * 4


def test_a_sampler_and_zero_give_this_rank_its_share(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    assert list(torch.utils.data.DistributedSampler(range(8), shuffle=False)) == [0, RANKS]
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, momentum=0.9)
    model(torch.ones(BATCH, WIDTH, device="cuda")).sum().backward()
    step = measure_steps(optimizer.step, model, optimizer.optim)
    assert (step.optimizer, step.communication) == (LAYER, 2 * LAYER)


def test_fsdp1(model):
    step = trained(FullyShardedDataParallel(model, device_id=0))
    assert step.communication == 2 * LAYER // RANKS + 2 * LAYER


@pytest.mark.parametrize(("shape", "all_reduced"), [((RANKS,), 0), ((2, 2), LAYER)])
def test_fsdp2_and_hsdp(model, shape, all_reduced):
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    step, shard = trained(fully_shard(model, mesh=mesh)), 2 * LAYER // shape[-1]
    assert (step.weights, step.communication) == (shard, shard + 2 * LAYER + all_reduced)


def test_tensor_parallelism_inside_fsdp2(model):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["tensor"], plan)
    step, shard = trained(fully_shard(model, mesh=mesh["data"])), 2 * LAYER // RANKS
    assert (step.weights, step.communication) == (shard, shard + LAYER + BATCH * WIDTH * 4)


def test_loss_parallel_never_gathers_the_logits(model):
    style = parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    head = parallel.parallelize_module(model[0], init_device_mesh("cuda", (RANKS,)), style)
    batch, labels = torch.ones(BATCH, WIDTH, device="cuda"), torch.arange(BATCH, device="cuda")

    def step():
        with parallel.loss_parallel():
            nn.functional.cross_entropy(head(batch), labels).backward()

    # For each row: its maximum, its sum, and the logit of its label.
    assert measure_steps(step, head).communication == 3 * BATCH * 4
