"""When advice is worked out, what is kept until then, and where it travels."""

import copy
import dataclasses
import gc
import json
import pickle
import weakref

import pytest
import torch
from torch import nn

from pytest_torchmem import DoesNotFit, Gpu, measure, measure_steps, register_flops, simulate
from pytest_torchmem.analysis.advice import kinds
from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.flops.registry import USER_RULES
from pytest_torchmem.events import Allocate, Free
from tests.support.programs import run_script

MIB = 2**20


def forgets_a_tensor(size=MIB):
    first = torch.ones(size)
    total = first.sum()
    return total + torch.ones(2 * size).sum()


def savings(step):
    return [(one.code, one.saves) for one in step.advice]


@pytest.fixture
def replays(monkeypatch):
    calls, original = [], kinds.all_advice
    monkeypatch.setattr(kinds, "all_advice", lambda *given: calls.append(1) or original(*given))
    return calls


def test_only_a_failed_budget_works_advice_out(pytester, replays):
    pytester.makepyfile("""
        import pytest, torch

        @pytest.mark.torchmem(baseline=False)
        @pytest.mark.parametrize("n", [2**20, 8], ids=["large", "small"])
        @pytest.mark.memory_budget(peak="10 MiB")
        def test_it(n):
            first = torch.ones(n)
            total = first.sum()
            total += torch.ones(2 * n).sum()
    """)
    pytester.runpytest("-k", "small").assert_outcomes(passed=1)
    assert replays == []
    pytester.runpytest("-k", "large").stdout.fnmatch_lines(["*4.0 MiB less peak: `first`, from*"])
    assert replays == [1]


def test_it_survives_copying_and_is_worked_out_only_when_asked_for(replays):
    with measure() as step:
        forgets_a_tensor()
    sent = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(step))))
    copies = [dataclasses.replace(step, name="other"), copy.deepcopy(step), step.devices["cpu"]]
    assert json.loads(json.dumps(dataclasses.asdict(step)))["peak"] == step.peak
    assert (sent, replays) == (step, [])
    for one in (step, sent, *copies):
        assert savings(one) == [("release", 4 * MIB)]
    assert pickle.loads(pickle.dumps(step)).advice == step.advice
    assert replays == [1, 1]


@pytest.mark.parametrize("largest", [0, 1, 2])
def test_it_is_for_the_step_that_has_the_peak(largest):
    sizes = iter([4 * MIB, *(MIB if step == largest else MIB // 2 for step in range(3))])
    step = measure_steps(lambda: forgets_a_tensor(next(sizes)))
    assert savings(step) == [("release", 4 * MIB)]


def test_of_two_tensors_from_one_line_it_tells_of_the_one_that_can_go():
    def run():
        small, large = torch.ones(MIB), torch.ones(2 * MIB)
        total = small.sum()
        return (large.repeat(2) * total).sum()

    with measure() as step:
        run()
    assert savings(step) == [("release", 4 * MIB)]
    assert step.advice[0].text.startswith("`small`")
    assert f"after line {run.__code__.co_firstlineno + 2}." in step.advice[0].text


def test_a_measurement_keeps_no_module_alive():
    def apply(layer, data):
        return layer(data)

    register_flops(apply)(lambda *arguments: 1)
    try:
        layer = nn.Linear(4, 4)
        alive = weakref.ref(layer), weakref.ref(layer.weight)
        with measure(layer) as step:
            apply(layer, torch.ones(4))
    finally:
        del USER_RULES[apply.__code__]
    del layer
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
    assert step.advice == ()


def test_a_step_over_the_limit_says_so_and_the_next_one_is_kept():
    analysis, pair = Analysis(flops=False, keeps=10), [Allocate("cpu", 1, MIB), Free("cpu", 1)]
    for _ in range(6):
        analysis.feed(pair)
    (reason,) = analysis.measurement("step", analysis.step_figures()).advice
    assert (reason.code, reason.saves) == ("unavailable", 0)
    assert "more than 10 events" in reason.text
    analysis.begin_step()
    analysis.feed(pair)
    assert analysis.measurement("step", analysis.step_figures()).advice == ()


def test_a_simulated_step_that_does_not_fit_gets_advice():
    with pytest.raises(DoesNotFit) as error, simulate(Gpu("small", memory="10 GiB")), measure():
        forgets_a_tensor(2**30)
    assert "4.0 GiB less peak: `first`, from" in str(error.value)


@pytest.mark.cuda(virtual=True)
def test_a_program_that_does_not_fit_gets_advice(tmp_path):
    source = """
        import torch

        model = torch.nn.Linear(1024, 2**15, device="cuda")
        optimizer = torch.optim.SGD(model.parameters())
        data = torch.empty(2**16, 1024, device="cuda")
        for _ in range(5):
            optimizer.zero_grad()
            logits = model(data)
            loss = logits.log_softmax(-1).mean()
            loss.backward()
            optimizer.step()
    """
    ran = run_script(tmp_path, source)
    assert ran.status == 1
    # The logits are 2**16 by 2**15 floats, and backward needs only their log_softmax.
    assert "8.0 GiB less peak: `logits`, from train.py:9," in ran.stderr
