"""Process groups and collectives, as rank 0 of four. test_first_rank.py runs these in a child."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_torchmem import measure

RANKS = 4


def sockets():
    links = (path.resolve().name for path in Path("/proc/self/fd").iterdir())
    return {link for link in links if link.startswith("socket:")}


@pytest.fixture(autouse=True)
def no_socket_and_no_group_left():
    before = sockets()
    yield
    assert sockets() <= before
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(params=["nccl cuda", "gloo cpu", "gloo cuda", "cpu:gloo,cuda:nccl cpu"])
def device(request):
    backend, device = request.param.split()
    dist.init_process_group(backend)
    assert dist.get_backend() == backend
    return device


def test_the_environment_is_torchruns():
    names = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE"
    assert [int(os.environ[name]) for name in names.split()] == [0, 0, 0, RANKS, RANKS, 1]
    assert dist.is_torchelastic_launched()


@pytest.mark.parametrize(
    "start",
    [
        lambda: dist.init_process_group(),
        lambda: dist.init_process_group(device_id=torch.device("cuda", 0)),
        lambda: dist.init_process_group("nccl", "env://", timedelta(seconds=5), RANKS, 0),
        lambda: dist.init_process_group("nccl", "tcp://localhost:0", rank=0, world_size=RANKS),
        lambda: dist.init_process_group("cpu:gloo,cuda:nccl", device_id=torch.device("cuda", 0)),
        lambda: dist.init_process_group("nccl", store=dist.TCPStore("localhost", 0, RANKS, True)),
    ],
)
def test_every_way_to_start_gives_groups_of_the_right_size(start, monkeypatch):
    monkeypatch.setenv("TORCH_DIST_INIT_BARRIER", "1")
    start()
    mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2))
    groups = None, dist.new_group([0, 1, 3]), mesh.get_group(0), dist.new_subgroups(2)[0]
    split = dist.split_group(split_ranks=[[1], [0, 2, 3]])
    for group, size in zip((*groups, split), (RANKS, 3, 2, 2, 3), strict=True):
        dist.all_reduce(total := torch.ones(1, device="cuda"), group=group)
        assert total.item() == size
    assert dist.new_group([1, 2]) == dist.GroupMember.NON_GROUP_MEMBER
    dist.barrier(device_ids=[0])


def test_a_gloo_group_beside_nccl():
    dist.init_process_group("nccl")
    side = dist.new_group([0, 2], backend="gloo", timeout=timedelta(seconds=5))
    dist.monitored_barrier(side)
    dist.barrier(side)
    dist.all_reduce(total := torch.ones(1), group=side, async_op=True).wait()
    assert total.item() == 2
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(total)


def test_reductions(device):
    for op, expected in {"SUM": 3 * RANKS, "PRODUCT": 3**RANKS, "MAX": 3, "MIN": 3}.items():
        dist.all_reduce(total := torch.tensor(3, device=device), getattr(dist.ReduceOp, op))
        assert total.item() == expected
    for root, expected in (0, 3 * RANKS), (1, 3):
        dist.reduce(total := torch.tensor(3, device=device), root)
        assert total.item() == expected
    whole, share = torch.arange(1, 9, device=device), torch.empty(2, dtype=int, device=device)
    dist.reduce_scatter_tensor(share, whole)
    assert share.tolist() == [RANKS, 2 * RANKS]
    dist.reduce_scatter(share.zero_(), list(whole.chunk(RANKS)))
    assert share.tolist() == [RANKS, 2 * RANKS]


def test_functional_collectives(device):
    from torch.distributed import _functional_collectives as functional

    ours, world = torch.tensor([3], device=device), dist.group.WORLD
    assert functional.all_reduce(ours, "max", world).tolist() == [3]
    whole = functional.all_gather_tensor(ours, 0, world)
    assert functional.reduce_scatter_tensor(whole, "sum", 0, world).tolist() == [3 * RANKS]


def test_copies(device):
    ours, whole = torch.tensor([5, 7], device=device), torch.arange(8, device=device)
    for gather in dist.all_gather, lambda parts, ours: dist.gather(ours, parts):
        gather(parts := [torch.zeros_like(ours) for _ in range(RANKS)], ours)
        assert torch.cat(parts).tolist() == [5, 7] * RANKS
    dist.all_gather_into_tensor(received := torch.zeros_like(whole), ours)
    assert received.tolist() == [5, 7] * RANKS
    dist.all_to_all_single(received, whole)
    assert received.tolist() == whole.tolist()
    dist.gather(ours, dst=1)
    dist.broadcast(ours, src=3)
    dist.send(ours, dst=1)
    assert ours.tolist() == [5, 7]
    dist.recv(ours, src=1)
    assert ours.tolist() == [0, 0]
    dist.scatter(ours, list(whole.chunk(RANKS)))
    assert ours.tolist() == [0, 1]
    ring = dist.P2POp(dist.isend, ours, 1), dist.P2POp(dist.irecv, ours.clone(), 3)
    assert all(work.wait() for work in dist.batch_isend_irecv(list(ring)))
    dist.barrier()


@pytest.mark.parametrize("ours", [{"length": 7}, bytes(range(256)) * 2**14], ids=["small", "4 MiB"])
def test_objects(device, ours):
    dist.all_gather_object(gathered := [None] * RANKS, ours)
    assert gathered == [ours] * RANKS
    dist.gather_object(ours, gathered := [None] * RANKS)
    assert gathered == [ours] * RANKS
    dist.scatter_object_list(received := [None], [ours, 1, 2, 3])
    dist.broadcast_object_list(received)
    dist.broadcast_object_list(received, src=2)
    dist.send_object_list(received, dst=1)
    assert (dist.recv_object_list(received, src=1), received) == (1, [ours])


def test_communication_is_what_was_handed_over(device):
    with measure() as step:
        ours, whole = torch.ones(256, device=device), torch.ones(256 * RANKS, device=device)
        dist.all_reduce(ours)
        dist.all_gather_into_tensor(whole, ours)
        dist.reduce_scatter_tensor(ours, whole)
        dist.send(ours, dst=1)
        dist.recv(ours, src=1)
    assert (step.communication, step.flops) == ((1 + 1 + RANKS + 1) * 256 * 4, 0)


def test_sharded_state_can_be_saved(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    dist.init_process_group("cpu:gloo,cuda:nccl")
    checkpoint.save(fully_shard(torch.nn.Linear(8, 8)).state_dict(), checkpoint_id=tmp_path)
    assert (tmp_path / ".metadata").exists()

    # The bias lies wholly in the last rank's shard.
    model = FullyShardedDataParallel(torch.nn.Linear(8, 8), device_id=0, use_orig_params=True)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
    state = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    assert [state[name]["exp_avg"].shape for name in ("weight", "bias")] == [(8, 8), (8,)]
