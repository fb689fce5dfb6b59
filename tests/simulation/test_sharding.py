"""``world_size``: one process answers for a rank of many."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from pytest_torchmem import MeasurementError, measure_steps, simulate
from tests.simulation.test_agreement import llama
from tests.support.ranks import LOOPBACK
from tests.support.sizes import F32

PARAMETERS = 3 * 2 * 256 * 512


def blocks():
    def block():
        return nn.Sequential(nn.Linear(256, 512, False), nn.GELU(), nn.Linear(512, 256, False))

    model = nn.Sequential(block(), block(), block())
    return model, list(model), lambda: model(torch.ones(64, 256)).sum()


def small_llama():
    _, (model, _, ids) = llama()
    return model, list(model.model.layers), lambda: model(ids, labels=ids).loss


def sharded_step(build, **options):
    model, parts, loss = build()
    for part in (*parts, model):
        fully_shard(part, **options)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return measure_steps(step, steps=1)


def on_gloo(build):
    return sharded_step(build, mesh=init_device_mesh("cpu", (2,)))


# Rajbhandari et al., ZeRO: 16 bytes a parameter, divided by the ranks.
@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_each_rank_has_its_share_of_16_bytes_a_parameter(ranks, dtype):
    with simulate("h100", world_size=ranks):
        step = sharded_step(blocks, mp_policy=MixedPrecisionPolicy(dtype))
    counters = 6 * F32
    assert step.weights == step.gradients == PARAMETERS * F32 // ranks
    assert step.weights + step.gradients + step.optimizer == 16 * PARAMETERS // ranks + counters
    # Shards are gathered for the forward and the backward pass; whole gradients are reduced.
    size = F32 if dtype is None else 2
    assert step.communication == (2 * PARAMETERS // ranks + PARAMETERS) * size
    assert (step.leak, step.flops_forward) == (0, 2 * 64 * PARAMETERS)


@pytest.mark.parametrize("build", [blocks, small_llama])
def test_two_ranks_agree_with_real_ones(ranks, build):
    real, _ = ranks.run(on_gloo, build)
    with simulate("cpu", world_size=2):
        predicted = sharded_step(build)
    print(f"peak is off by {predicted.peak / real.peak - 1:+.2%}")
    assert predicted.peak == pytest.approx(real.peak, rel=0.02)
    for figure in ("weights", "gradients", "optimizer", "communication", "flops"):
        assert getattr(predicted, figure) == getattr(real, figure), figure


def test_a_scripts_own_group_and_mesh_of_gpus():
    with simulate("h100", world_size=8):
        distributed.init_process_group("nccl")
        mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("replicate", "shard"))
        step = sharded_step(blocks, mesh=mesh)
        distributed.destroy_process_group()
    assert step.weights == PARAMETERS * F32 // 4


def test_a_group_that_exists_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        with pytest.raises(MeasurementError, match="there is one already"), simulate(world_size=2):
            pass
        assert distributed.get_world_size() == 1
    finally:
        distributed.destroy_process_group()
