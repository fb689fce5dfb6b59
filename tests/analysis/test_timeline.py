"""The timeline of memory over a step, from events written by hand and from real steps."""

import tracemalloc
from itertools import groupby, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.memory.timeline import MOST_BUCKETS
from pytest_torchmem.events import (
    Allocate,
    End,
    Enter,
    Free,
    Holder,
    Holdings,
    Leave,
    Operator,
    Role,
    Scope,
    Storage,
)
from pytest_torchmem.measurement import BANDS, MeasureOptions, timeline_of
from pytest_torchmem.profilers.graph.profile import profile_graph_with
from pytest_torchmem.profilers.measure import measure_steps_with, measure_with
from tests.analysis.test_analysis import analyse

WITH_TIMELINE = MeasureOptions(timeline=True)


def moments(measurement):
    return [
        (phase, {band: n for band, n in zip(BANDS, amounts, strict=True) if n})
        for _, phase, amounts in timeline_of(measurement)
    ]


def drawn(*events):
    return moments(analyse(events, timeline=True))


def holdings(role, *blocks):
    storages = tuple(Storage("cpu", address, size) for address, size in blocks)
    return Holdings({Holder(0, role, None): storages})


def test_a_role_that_is_learnt_later_holds_from_the_allocation_on():
    assert drawn(
        *(Allocate("cpu", 1, 10), Allocate("cpu", 2, 7), Free("cpu", 2)),
        *(Enter(Scope.BACKWARD), Allocate("cpu", 3, 100), Free("cpu", 1)),
        *(holdings(Role.GRADIENTS, (3, 100)), Leave(Scope.BACKWARD)),
        *(Enter(Scope.OPTIMIZER), Allocate("cpu", 4, 200), holdings(Role.OPTIMIZER, (4, 200))),
        *(Leave(Scope.OPTIMIZER), Free("cpu", 3), holdings(Role.WEIGHTS, (9, 50))),
    ) == [
        ("forward", {"weights": 50}),
        ("forward", {"weights": 50, "activations": 10}),
        ("forward", {"weights": 50, "activations": 10, "temporaries": 7}),
        ("forward", {"weights": 50, "activations": 10}),
        ("backward", {"weights": 50, "activations": 10, "gradients": 100}),
        ("backward", {"weights": 50, "gradients": 100}),
        ("optimizer", {"weights": 50, "gradients": 100, "optimizer": 200}),
        ("optimizer", {"weights": 50, "optimizer": 200}),
    ]


def test_scalars_take_no_room_from_a_large_tensor():
    scalars = [Allocate("cpu", 2, 4), Free("cpu", 2)] * 500
    large = [Allocate("cpu", 1, 10**7), Free("cpu", 1)]
    result = analyse([*scalars, *large, *scalars], timeline=True)
    found = [(moment.traffic, sum(moment.amounts)) for moment in timeline_of(result)]
    first, second = 4 * 1000 + 10**7, 4 * 1000 + 2 * 10**7
    assert found == [(4, 4), (first, 10**7), (second, 0), (second + 4, 4), (second + 4 * 1000, 0)]


def test_workspace_is_neither_drawn_nor_given_room():
    workspace = [Operator("aten::sum"), Allocate("cpu", 1, 700), Free("cpu", 1), End()]
    assert drawn(*workspace, Allocate("cpu", 2, 5)) == drawn(Allocate("cpu", 2, 5))


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 99), st.booleans()), max_size=80))
def test_thinning_keeps_the_fullest_moment_of_each_stretch(actions):
    events, alive, history, traffic = [], {}, [{}], [0]
    for address, size, is_gradient in actions:
        if address in alive:
            _, size = alive.pop(address)
            events.append(Free("cpu", address))
        else:
            alive[address] = "gradients" if is_gradient else "temporaries", size
            events.append(Allocate("cpu", address, size))
            if is_gradient:
                holder = Holder(len(events), Role.GRADIENTS, None)
                events.append(Holdings({holder: (Storage("cpu", address, size),)}))
        traffic.append(traffic[-1] + size)
        bands = {band for band, _ in alive.values()}
        history.append({b: sum(n for own, n in alive.values() if own == b) for b in bands})
    middles = [0] + [(before + after) // 2 for before, after in pairwise(traffic)]
    stretch = next(2**power for power in range(20) if 8 * 2**power > middles[-1])
    fullest = [
        max(times, key=lambda time: sum(history[time].values()))
        for _, times in groupby(range(len(history)), lambda time: middles[time] // stretch)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pytest_torchmem.analysis.memory.timeline.MOST_BUCKETS", 8)
        found = [amounts for _, amounts in drawn(*events)]
    assert found == [history[time] for time in dict.fromkeys([*fullest, len(history) - 1])]


def test_a_long_block_keeps_its_one_spike_in_bounded_memory():
    churn = [Allocate("cpu", 1, 10), Free("cpu", 1)] * 1000
    analysis = Analysis(flops=False, timeline=True, keeps=0)
    tracemalloc.start()
    try:
        analysis.feed([*churn, Allocate("cpu", 2, 777), Free("cpu", 2)])
        early, _ = tracemalloc.get_traced_memory()
        for _ in range(7):
            analysis.feed(churn)
        late, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    timeline = timeline_of(analysis.measurement("step", analysis.step_figures()))
    assert late < 1.5 * early
    assert len(timeline) <= MOST_BUCKETS + 1
    assert sorted(sum(moment.amounts) for moment in timeline)[-2:] == [10, 777]


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 8))


WEIGHTS = 4 * (64 * 128 + 128 + 128 * 8 + 8)


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_training_step_agrees_with_its_figures(warmup):
    model, batch = mlp(), torch.randn(32, 64)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    result = measure_steps_with(WITH_TIMELINE, step, [batch], None, warmup, steps=1, flops=True)
    phases, amounts = zip(*moments(result), strict=True)
    assert list(dict.fromkeys(phases)) == ["forward", "backward", "optimizer"]
    assert max(sum(moment.values()) for moment in amounts) == result.peak
    state = {"weights": WEIGHTS, "gradients": WEIGHTS, "optimizer": 2 * WEIGHTS + 4 * 4}
    assert amounts[-1] == state | {"tracked": 4 * 32 * 64}
    assert amounts[0] == (amounts[-1] if warmup else {"weights": WEIGHTS, "tracked": 4 * 32 * 64})
    # ReLU's output and the loss. The logits are gone before backward starts.
    assert max(moment.get("activations", 0) for moment in amounts) == result.activations
    assert result.activations == 4 * 32 * 128 + 4


def test_without_a_backward_pass_only_the_output_is_an_activation():
    model, batch = mlp(), torch.randn(32, 64)
    with torch.no_grad(), measure_with(WITH_TIMELINE, (), None, flops=True) as result:
        model(batch)
    amounts = [amounts for _, amounts in moments(result)]
    assert max(moment.get("activations", 0) for moment in amounts) == 4 * 32 * 8
    assert max(moment.get("temporaries", 0) for moment in amounts) == 2 * 4 * 32 * 128


def test_a_graph_profile_has_one_too():
    result = profile_graph_with(
        WITH_TIMELINE, mlp(), (torch.randn(32, 64),), None, None
    ).measurement
    assert max(sum(moment.amounts) for moment in timeline_of(result)) == result.peak > 2 * WEIGHTS


def test_none_is_kept_unasked():
    assert timeline_of(analyse([Allocate("cpu", 1, 10)])) == ()
