"""FSDP2 as rank 0 of a process group that moves no data, which changes no size."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from pytest_torchmem import measure, measure_steps

RANKS = 4
LAYER = 64 * 64 * 4


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    yield init_device_mesh("cpu", (RANKS,))
    dist.destroy_process_group()


def sharded(mesh, **options):
    """Two layers that are gathered one by one, and a third that is the root's."""
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    for part in (model[0], model[1], model):
        fully_shard(part, mesh=mesh, **options)
    return model


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("named", [True, False])
def test_state_is_the_local_shards(mesh, dtype, named):
    model = sharded(mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    optimizer = torch.optim.AdamW(model.parameters())
    with measure(*[model, optimizer] * named) as step:
        model(torch.ones(8, 64)).sum().backward()
        optimizer.step()
    assert step.weights == step.gradients == 3 * LAYER // RANKS
    assert step.optimizer == 2 * 3 * LAYER // RANKS + 3 * 4
    assert step.layers["2"].weights == LAYER // RANKS
    assert step.layers["2"].settings["dtype"] == "float32"
    assert step.notes == ()


def test_copies_gathered_before_the_block_count_until_they_are_freed(mesh):
    model = sharded(mesh)
    model(torch.ones(8, 64)).sum().backward()
    model.zero_grad()
    model.unshard()
    with measure(model) as held:
        pass
    with measure(model) as freed:
        model.reshard()
        torch.empty(2 * LAYER, dtype=torch.uint8)
    assert held.weights == freed.weights == 3 * LAYER // RANKS
    assert held.peak == held.weights + LAYER
    assert freed.peak == freed.weights + 2 * LAYER
    assert freed.notes == ()


def test_gradients_that_are_not_reduced_yet_count_in_peak_alone(mesh):
    model = sharded(mesh)
    model.set_requires_gradient_sync(False)
    model(torch.ones(8, 64)).sum().backward()
    with measure(model) as step:
        pass
    assert (step.gradients, step.peak) == (0, 3 * LAYER // RANKS + 3 * LAYER)


def test_steady_steps_neither_leak_nor_add_notes(mesh):
    model, batch = sharded(mesh), torch.ones(8, 64)
    step = measure_steps(lambda: model(batch).sum().backward(), model, warmup=2)
    assert (step.leak, step.notes) == (0, ())
    assert step.flops_forward == 3 * 2 * 8 * 64 * 64
