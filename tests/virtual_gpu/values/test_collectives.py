"""A group of one keeps true values. What other ranks would send is made up."""

import copy

import pytest
import torch
from torch import distributed, nn

pytestmark = pytest.mark.cuda


@pytest.fixture
def join():
    yield lambda size: distributed.init_process_group(
        "nccl", store=distributed.HashStore(), rank=0, world_size=size
    )
    distributed.destroy_process_group()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model)


@pytest.mark.usefixtures("all_true")
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, sharded])
def test_one_rank_trains_like_the_cpu(wrap, join):
    def last_loss(model, data):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(data).square().mean()).backward()
            optimizer.step()
        return loss.item()

    join(1)
    model, data = nn.Linear(4, 2), torch.randn(3, 4)
    on_gpu = last_loss(wrap(copy.deepcopy(model).cuda()), data.cuda())
    assert on_gpu == pytest.approx(last_loss(model, data), rel=1e-4)


@pytest.mark.usefixtures("all_true")
def test_a_dtensor_has_true_values(join):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    join(1)
    ones = distribute_tensor(torch.ones(4, 4), init_device_mesh("cuda", (1,)), [Shard(0)])
    assert (ones @ ones % 3).full_tensor().sum().item() == 4 * 4 * (4 % 3)


def test_other_ranks_are_made_up_to_agree_with_ours(join, reads):
    join(2)
    ours = torch.tensor([3], device="cuda")
    distributed.broadcast(ours, src=0)
    assert (ours.item(), len(reads)) == (3, 0)
    distributed.all_gather(gathered := [torch.empty_like(ours) for _ in range(2)], ours)
    assert (gathered[1].item(), len(reads)) == (3, 1)
    distributed.all_reduce(ours)
    assert (ours.item(), len(reads)) == (2 * 3, 2)
