"""Real collectives, on two gloo ranks. The functions that are not tests run on each rank."""

import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

from pytest_torchmem import measure, measure_steps, notes
from pytest_torchmem.figures import IN_BASELINES
from pytest_torchmem.measurement import figures_of
from pytest_torchmem.recording.distributed import gloo
from pytest_torchmem.torch_compat.dispatcher import argument_names, find_operator
from pytest_torchmem.torch_compat.distributed import FUNCTIONAL_WAIT

pytestmark = pytest.mark.skipif(not gloo.CAN_BE_WATCHED, reason="exact only with /proc")

LAYER = 64 * 128 * 4
FORWARD = 2 * 2 * 8 * 64 * 128
BACKWARD = 3 * 2 * 8 * 64 * 128


def parallelized(kind):
    middle = nn.BatchNorm1d(128, affine=False) if kind == "ddp with buffers" else nn.GELU()
    model = nn.Sequential(nn.Linear(64, 128, bias=False), middle, nn.Linear(128, 64, bias=False))
    if kind.startswith("ddp"):
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    if kind == "fsdp":
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def training_step(kind):
    model, batch = parallelized(kind), torch.ones(8, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    return step


def repeated(step, times):
    results = []
    for _ in range(times):
        with measure() as result:
            step()
        results.append(result)
    return results


def train(kind, times):
    return repeated(training_step(kind), times)


def the_same(results):
    assert len({(str(figures_of(r, IN_BASELINES)), r.notes) for r in results}) == 1
    assert results[0].notes == ()
    return results[0]


def test_ddp_sends_its_gradients_and_is_the_same_every_time(ranks):
    first, second = ranks.run(train, "ddp", 22)
    step = the_same(first[2:] + second[2:])
    assert step.communication == step.gradients == step.weights == 2 * LAYER
    assert (step.flops, step.retained) == (FORWARD + BACKWARD, 0)


def test_ddp_sends_its_buffers_too_and_keeps_no_copy(ranks):
    step = the_same(ranks.run(train, "ddp with buffers", 22)[0][2:])
    assert step.communication == step.gradients + step.buffers == 2 * LAYER + 2 * 128 * 4 + 8
    assert step.retained == 0


def test_fsdp_holds_half_of_the_state_and_is_the_same_every_time(ranks):
    first, second = ranks.run(train, "fsdp", 21)
    step = the_same(first[1:] + second[1:])
    assert step.weights == step.gradients == step.optimizer == 2 * LAYER // 2
    # The root's layer stays gathered for backward; the other is gathered twice.
    assert step.communication == 3 * LAYER // 2 + 2 * LAYER
    assert (step.flops, step.retained) == (FORWARD + BACKWARD, 0)
    assert step.peak > step.weights + step.optimizer + 2 * LAYER


def test_dtensors_count_local_work_from_the_first_call(ranks):
    results = ranks.run(train, "tensor parallel", 21)[0]
    assert {(r.flops_forward, r.flops_backward) for r in results} == {(FORWARD // 2, BACKWARD // 2)}
    step = the_same(results[1:])
    assert (step.weights, step.communication) == (2 * LAYER // 2, 8 * 64 * 4)


def steady(kind, flops):
    return measure_steps(training_step(kind), warmup=2, flops=flops)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_without_flops_memory_is_the_same_and_communication_is_unknown(ranks, kind):
    (whole, _), (bare, _) = ranks.run(steady, kind, True), ranks.run(steady, kind, False)
    assert (whole.leak, whole.notes) == (0, ())
    assert (bare.peak, bare.leak) == (whole.peak, 0)
    assert (bare.communication, bare.notes) == (None, (notes.COMMUNICATION_OFF,))


def ten(count=None):
    return torch.ones(10) if count is None else [torch.ones(10) for _ in range(count)]


def on_root(value):
    return None if dist.get_rank() else value


def in_the_background():
    x = ten()
    dist.all_reduce(x, async_op=True).wait()


COLLECTIVES = {
    "all_reduce": (lambda: dist.all_reduce(ten()), [40, 40]),
    "async": (in_the_background, [40, 40]),
    "all_gather": (lambda: dist.all_gather(ten(2), ten()), [40, 40]),
    "reduce_scatter": (lambda: dist.reduce_scatter(ten(), ten(2)), [80, 80]),
    "scatter": (lambda: dist.scatter(ten(), on_root(ten(2)), src=0), [80, 0]),
    "gather": (lambda: dist.gather(ten(), on_root(ten(2)), dst=0), [40, 40]),
    "half": (lambda: dist.broadcast(ten().bfloat16(), 0), [20, 20]),
    "all_to_all": (lambda: dist.all_to_all_single(ten(), ten()), [40, 40]),
    "send": (lambda: dist.recv(ten(), 0) if dist.get_rank() else dist.send(ten(), 1), [40, None]),
    "barrier": (dist.barrier, [None, None]),
    "functional": (lambda: functional.all_reduce(ten(), "sum", dist.group.WORLD) + 1, [40, 40]),
    "gathered": (lambda: functional.all_gather_tensor(ten(), 0, dist.group.WORLD) + 1, [40, 40]),
}


def collect(name):
    return repeated(COLLECTIVES[name][0], 10)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_inputs_count_once_and_nothing_stays_behind(ranks, name):
    steps = [the_same(results) for results in ranks.run(collect, name)]
    assert [step.communication for step in steps] == COLLECTIVES[name][1]
    # torch 2.9 keeps a barrier's one byte until the next.
    assert max(step.retained for step in steps) <= (name == "barrier")


def bypass_the_function():
    return repeated(lambda: dist.group.WORLD.reduce_scatter([ten()], [ten(2)]).wait(), 1)[0].notes


def test_inputs_that_cannot_be_seen_get_a_note(ranks):
    note = notes.UNCOUNTED_COLLECTIVE.format(operator="c10d::reduce_scatter_")
    assert ranks.run(bypass_the_function) == [(note,), (note,)]


def drop_early():
    """Rank 1 joins the collective only once rank 0 has let go of it."""
    other, freed = dist.new_group(), threading.Event()
    with measure() as step:
        if dist.get_rank() == 0:
            x = ten()
            weakref.finalize(x.untyped_storage(), freed.set)
            dist.all_reduce(x, async_op=True)
            del x
            dist.barrier(other)
            assert freed.wait(30)
        else:
            dist.barrier(other)
            dist.all_reduce(ten())
    return step.notes


def test_a_tensor_that_gloo_frees_gets_a_note(ranks):
    assert ranks.run(drop_early) == [(notes.FREED_BY_GLOO,), ()]


def old_fsdp():
    model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    return repeated(lambda: model(torch.ones(4)), 1)[0].notes


def test_fsdp1_gets_a_note(ranks):
    assert notes.FSDP1 in ranks.run(old_fsdp)[0]


def callback_runs_on_a_known_worker():
    """Rank 1 joins the collective only once rank 0's callback is in place."""
    other = dist.new_group()
    if dist.get_rank():
        dist.barrier(other)
        return dist.all_reduce(ten())
    future = dist.all_reduce(ten(), async_op=True).get_future()
    thread = future.then(lambda _: str(threading.get_native_id()))
    dist.barrier(other)
    return thread.wait() in gloo.GlooThreads().find()


def test_gloos_workers_and_operators_are_where_we_look_for_them(ranks):
    assert ranks.run(callback_runs_on_a_known_worker)[0]
    assert argument_names(find_operator(FUNCTIONAL_WAIT).default) == ["tensor"]
    assert argument_names(find_operator("c10d::_allgather_base_").default)[:2] == [
        "output_tensor",
        "input_tensor",
    ]
