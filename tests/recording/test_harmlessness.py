"""The watched code behaves as it would alone, and gets its process back."""

import copy
import gc
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from unittest import mock

import coverage
import pytest
import torch
from torch import nn

from pytest_torchmem import measure
from tests.support.sizes import about
from tests.support.workloads import transformer_with_dropout


def process_state():
    return (
        gc.isenabled(),
        gc.get_threshold(),
        sys.gettrace(),
        sys.getprofile(),
        dict(os.environ),
        torch.autograd._profiler_enabled(),
        torch.is_grad_enabled(),
        dict(vars(nn.Module)),
        dict(vars(torch.autograd)),
    )


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_the_process_and_the_model_are_as_they_were(error):
    class Fails(nn.Linear):
        def forward(self, x):
            if error:
                raise error
            return super().forward(x)

    model = nn.Sequential(Fails(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    before = process_state(), copy.deepcopy(model[0]._forward_hooks), set(vars(model[0]))
    with pytest.raises(error) if error else nullcontext(), measure(model, optimizer) as step:
        model(torch.ones(4))
    assert (process_state(), model[0]._forward_hooks, set(vars(model[0]))) == before
    assert sys._getframe().f_trace in (None, sys.gettrace())
    assert any("exception" in note for note in step.notes) == bool(error)


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        with measure():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_training_gives_the_same_bits():
    results = []
    for context in (nullcontext, measure):
        torch.manual_seed(0)
        step, (model, _, _) = transformer_with_dropout()
        with context():
            step()
        results.append([*model.parameters(), torch.get_rng_state()])
    assert all(map(torch.equal, *results))


def test_autograds_in_place_check_still_fires():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"), measure():
        x.exp().mul_(2).sum().backward()


def test_a_forward_that_rebinds_its_argument_frees_it():
    class Chain(nn.Module):
        def forward(self, box):
            x = box.pop()
            x = x + 1
            return x + 1

    with measure() as step:
        Chain()([torch.ones(1024)])
    assert step.peak == about(2 * 4096)


@pytest.mark.parametrize("flops", [True, False])
def test_swap_tensors_works(flops):
    model = nn.Linear(4, 4)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with measure(model, flops=flops) as step:
            model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert step.weights == 5 * 4 * 8


@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_coverage_stays_whole(tmp_path, monkeypatch, core):
    monkeypatch.setenv("COVERAGE_CORE", core)
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "def double(x):\n"
        "    for _ in range(2):\n"
        "        x = x * 2\n"
        "    return x\n"
        "with context() as step:\n"
        "    torch.nn.ReLU()(double(torch.ones(8)))\n"
        "    double(torch.ones(8))\n"
        "double(torch.ones(1))\n"
    )
    arcs = []
    for context in (nullcontext, measure):
        tracer = coverage.Coverage(
            data_file=None, branch=True, include=[str(script)], config_file=False
        )
        with tracer.collect():
            exec(compile(script.read_text(), script, "exec"), {"context": context})
        arcs.append(sorted(tracer.get_data().arcs(str(script))))
    assert arcs[0] == arcs[1]


def test_nothing_is_printed():
    program = (
        "import torch, pytest_torchmem\n"
        "old = torch.ones(1000)\n"
        "with pytest_torchmem.measure():\n"
        "    del old\n"
    )
    run = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")


def test_an_exception_that_the_block_catches_leaves_the_layers_in_order():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(8, 8, bias=False))
    with measure() as step:
        with suppress(RuntimeError):
            model(torch.ones(1, 4))
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert (step.layers[""].flops, step.flops) == (2 * 4 * 4, 2 * 4 * 4 + 2 * 2 * 2 * 2)


def test_a_long_block_leaves_no_garbage_of_ours_for_the_paused_collector():
    model, batch = nn.Linear(8, 8), torch.ones(4, 8)
    with measure():
        model(batch).sum().backward()
        gc.collect()
        for _ in range(1000):
            model(batch).sum().backward()
        assert gc.collect() < 100


def test_a_mock_of_open_gets_only_the_blocks_own_calls():
    with measure():  # The first imports what measuring needs.
        pass
    with mock.patch("builtins.open", mock.mock_open()) as opened, measure() as step:
        open("settings").close()
        torch.ones(256)
    opened.assert_called_once_with("settings")
    assert step.peak == 256 * 4
