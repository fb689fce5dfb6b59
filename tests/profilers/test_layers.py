"""``profile_layers``."""

import re
import time

import pytest
import torch
from torch import nn

from pytest_torchmem import MeasurementError, measure, profile_layers
from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.events import Allocate, End, KernelTime, Operator, Timestamp
from pytest_torchmem.profilers.layers.costs import LayerCosts
from tests.support import workloads
from tests.support.sizes import F32


def network():
    encoder = nn.Sequential(nn.Linear(16, 64, bias=False), nn.Tanh())
    return nn.Sequential(encoder, nn.Linear(64, 4, bias=False))


@pytest.mark.parametrize("figure", ["cpu_time", "cpu_memory", "flops"])
@pytest.mark.parametrize(
    "build", [workloads.cnn, workloads.transformer, workloads.checkpointed_mlp]
)
def test_rows_add_up(build, figure):
    step, (model, _, _) = build()
    with profile_layers(model) as profile:
        step()

    def own(row):
        return getattr(row, f"self_{figure}")

    def total(row):
        return pytest.approx(getattr(row, figure), rel=1e-9, abs=1e-12)

    def check_operator(row):
        assert own(row) + sum(map(check_operator, row.operators.values())) == total(row)
        return getattr(row, figure)

    layers = profile.layers
    assert list(layers) == [name for name, _ in model.named_modules()]
    assert sum(map(own, layers.values())) + own(profile.outside) == total(profile.total)
    for name, row in layers.items():
        under = [other for path, other in layers.items() if f"{path}.".startswith(f"{name}.")]
        assert sum(map(own, under if name else layers.values())) == total(row)
        assert getattr(row.forward, figure) + getattr(row.backward, figure) == total(row)
        in_operators = sum(map(check_operator, row.operators.values()))
        assert in_operators <= own(row) + 1e-12
        assert figure != "flops" or in_operators == own(row)
    assert getattr(profile.total, figure) > 0


def test_memory_and_flops_forward_and_backward():
    model, batch = network(), torch.ones(8, 16)
    with measure() as step, profile_layers(model) as profile:
        model(batch).sum().backward()
    first = profile.layers["0.0"]
    assert (first.forward.cpu_memory, first.backward.cpu_memory) == (8 * 64 * F32, 16 * 64 * F32)
    assert first.flops_forward == first.flops_backward == 2 * 8 * 16 * 64
    assert profile.layers["0"].forward.cpu_memory == 2 * 8 * 64 * F32
    assert profile.layers["0"].self_cpu_memory == 0
    assert first.operators["aten::linear"].operators["aten::matmul"].flops == 2 * 8 * 16 * 64
    assert first.operators["MmBackward0"].backward.flops == 2 * 8 * 16 * 64
    assert (first.device_time, first.device_memory) == (None, None)
    assert profile.total.flops == step.flops


def test_time_is_in_seconds_and_goes_to_the_layer_that_spent_it():
    class Slow(nn.Module):
        def forward(self, x):
            time.sleep(0.05)
            return x

    model = nn.Sequential(nn.Sequential(Slow()))
    start = time.perf_counter()
    with profile_layers(model) as profile:
        model(None)
        model(None)
    assert 0.099 <= profile.layers["0.0"].self_cpu_time <= profile.layers[""].cpu_time
    assert profile.total.cpu_time <= time.perf_counter() - start


def test_a_shared_layer_and_many_calls():
    shared = nn.Linear(8, 8, bias=False)
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared))
    batch = torch.ones(1, 8)
    with profile_layers(model) as profile:
        for _ in range(400):
            model(batch)
    row = profile.layers["0.0"]
    assert row.calls == row.operators["aten::linear"].calls == 3 * 400
    assert profile.layers["1"].flops == 2 * profile.layers["0"].flops == 2 * 400 * 2 * 8 * 8
    assert profile.layers[""].cpu_memory == row.cpu_memory == 3 * 400 * 8 * F32


def test_the_names_are_the_given_models_whatever_else_runs():
    model = network()
    with profile_layers(model[1]) as profile:
        model(torch.ones(1, 16))
    assert list(profile.layers) == [""]
    assert (profile.layers[""].flops, profile.outside.flops) == (2 * 64 * 4, 2 * 16 * 64)


@pytest.mark.parametrize(
    ("paths", "names", "outside"),
    [
        (["0"], ["0", "0.0", "0.1"], 64 * 4),
        (" 1 ", ["1"], 16 * 64),
        (["*.1", "1"], ["0.1", "1"], 16 * 64),
        (re.compile("^0$"), ["0"], 16 * 64 + 64 * 4),
    ],
)
def test_paths_select_layers(paths, names, outside):
    model = network()
    with profile_layers(model, paths=paths) as profile:
        model(torch.ones(1, 16))
    assert (list(profile.layers), profile.outside.flops) == (names, 2 * outside)


def test_a_mistyped_path():
    with pytest.raises(ValueError, match=r"matches no layer. Did you mean 'encoder'"):
        profile_layers(nn.ModuleDict({"encoder": nn.ReLU()}), paths=["encodr"])


def test_switched_off_it_records_nothing():
    model = network()
    with profile_layers(model, enabled=False) as profile, torch.profiler.profile():
        model(torch.ones(1, 16))
    assert (profile.layers, profile.total.cpu_time) == ({}, 0)


def test_the_table_is_a_tree_whose_operators_can_be_hidden():
    model = network()
    with profile_layers(model) as profile:
        with pytest.raises(MeasurementError, match="after the `with`"):
            _ = profile.layers
        model(torch.ones(1, 16))

    def labels(text):
        return [re.split(r"\s\s+", line)[0] for line in text.splitlines()]

    assert labels(profile.table(operators=False)) == [
        "layer",
        "(model) (Sequential)",
        "| 0 (Sequential)",
        "| | 0 (Linear)",
        "| | 1 (Tanh)",
        "| 1 (Linear)",
        "(outside)",
        "total",
    ]
    assert labels(str(profile))[3:5] == ["| | 0 (Linear)", "| | | aten::linear"]


def test_a_gpus_time_and_memory_are_kept_apart():
    analysis = Analysis(flops=True)
    costs = LayerCosts(analysis)
    inner = [Timestamp(1000), Operator("aten::exp"), KernelTime(7000), Allocate("cuda:0", 1, 512)]
    analysis.feed(
        [
            Timestamp(0, True),
            Operator("aten::outer_op"),
            *inner,
            Timestamp(4000),
            End(),
            Timestamp(5000),
            End(),
        ]
    )
    _, outside, _ = costs.rows(None)
    row = outside.operators["aten::outer_op"]
    times = row.cpu_time, row.self_cpu_time, row.device_time, row.self_device_time
    assert times == pytest.approx((5e-6, 2e-6, 7e-6, 0))
    assert (row.cpu_memory, row.device_memory, row.self_device_memory) == (0, 512, 0)
