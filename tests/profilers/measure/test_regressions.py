"""Small versions of faults that people have reported, each before and after."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_torchmem import measure, measure_steps
from tests.support.models import BlockMLP
from tests.support.sizes import F32, MiB, about

NARROW, WIDE = 512 * 128 * F32, 512 * 512 * F32
PRODUCT = 2 * 512 * 128 * 512


def test_an_output_cast_to_fp32():
    model, x = nn.Linear(64, 8192).bfloat16(), torch.randn(256, 64).bfloat16()
    with torch.no_grad():
        with measure(model) as before:
            model(x)
        with measure(model) as after:
            model(x).float()
    assert before.peak - before.weights == 256 * 8192 * 2
    assert after.peak - after.weights == 256 * 8192 * (2 + 4)


@pytest.mark.parametrize(
    ("checkpointed", "retained"),
    [(True, 8 * (NARROW + len(torch.get_rng_state()))), (False, 8 * (2 * WIDE + NARROW))],
)
def test_checkpointing_saves_memory(checkpointed, retained):
    model, x = BlockMLP(checkpointed), torch.randn(512, 128)
    with measure(model) as step:
        _output = model(x)
    assert step.retained == retained


@pytest.mark.parametrize(("checkpointed", "recomputed"), [(True, 8), (False, 0)])
def test_checkpointing_costs_flops(checkpointed, recomputed):
    """Recomputation stops before each block's last product, whose result nobody needs."""
    model, x = BlockMLP(checkpointed), torch.randn(512, 128)
    with measure(model) as step:
        model(x).sum().backward()
    assert step.flops_forward == 16 * PRODUCT
    assert step.flops_backward == (2 * 16 - 1 + recomputed) * PRODUCT
    assert step.flops == (3_690_987_520 if checkpointed else 3_154_116_608)


def test_attention_falls_back_to_math():
    q = torch.randn(1, 4, 512, 32, requires_grad=True)
    with measure() as fused:
        functional.scaled_dot_product_attention(q, q, q)
    with measure() as math:
        functional.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    assert fused.peak == 4 * 512 * (32 + 1) * F32
    assert math.peak == about(3 * 4 * 512 * 512 * F32 + 3 * 4 * 512 * 32 * F32)


def test_a_forward_pass_loses_its_no_grad():
    model, x = BlockMLP(), torch.randn(512, 128)
    with measure(model) as before, torch.no_grad():
        _first = model(x)
    with measure(model) as after:
        _second = model(x)
    assert (before.retained, after.retained) == (NARROW, 8 * (2 * WIDE + NARROW))


@pytest.mark.parametrize(("detach", "leak"), [(True, 0), (False, NARROW)])
def test_a_metric_is_logged_without_detach(detach, leak):
    model, x, log = BlockMLP(), torch.randn(512, 128), []

    def step():
        y = model(x)
        y.sum().backward()
        metric = (y - 1).square().mean()
        log.append(metric.detach() if detach else metric)

    result = measure_steps(step, model)
    assert result.leak == about(leak)
    if leak:
        assert result.sources["leak"][0].text == "metric = (y - 1).square().mean()"


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize(("window", "leak"), [(1, 0), (100, MiB)])
def test_a_history_grows_by_cat(window, leak, warmup):
    history = torch.zeros(1, MiB // F32)

    def step():
        nonlocal history
        history = torch.cat([history, torch.ones(1, MiB // F32)])[-window:].clone()

    assert measure_steps(step, warmup=warmup).leak == leak


def language_model(tied):
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(("tied", "copies"), [(True, 1), (False, 2)])
def test_tied_weights_come_apart(tied, copies):
    model = language_model(tied)
    with measure(model) as step:
        model(torch.arange(4)).sum().backward()
    assert step.weights == step.gradients == step.layers[""].weights == copies * 1000 * 64 * F32
    assert step.layers["0"].weights == step.layers["1"].weights == 1000 * 64 * F32
    assert step.layers["1"].settings.get("tied_to") == ("0" if tied else None)


def test_two_parameters_on_one_storage():
    model = language_model(tied=False)
    model.load_state_dict(language_model(tied=True).state_dict(), assign=True)
    assert model[0].weight is not model[1].weight
    with measure(model) as step:
        pass
    assert step.weights == 1000 * 64 * F32


@pytest.mark.parametrize(("foreach", "temporaries"), [(False, 3), (True, 16)])
def test_the_optimizer_turns_foreach_on(foreach, temporaries):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    model(torch.randn(1, 256)).sum().backward()
    optimizer.step()
    with measure(model, optimizer) as step:
        optimizer.step()
    state = step.weights + step.gradients + step.optimizer
    assert step.peak - state == about(temporaries * 256 * 256 * F32)


@pytest.mark.parametrize(("cycle", "alive"), [(False, 1), (True, 10)])
def test_tensors_dropped_in_reference_cycles(cycle, alive):
    def drop_one():
        box = [torch.zeros(MiB // F32), *([] for _ in range(1000))]
        if cycle:
            box.append(box)

    with measure() as step:
        for _ in range(10):
            drop_one()
    assert step.peak == alive * MiB


def test_a_view_keeps_its_whole_storage():
    with measure() as clone:
        _first = torch.randn(8, 197, 64)[:, 0].clone()
    with measure() as view:
        _second = torch.randn(8, 197, 64)[:, 0]
    assert (clone.retained, view.retained) == (8 * 64 * F32, 8 * 197 * 64 * F32)


def test_a_head_runs_on_positions_that_are_not_used():
    head, x = nn.Linear(64, 8192), torch.randn(256, 64)
    with measure() as before:
        head(x[-1:])
    with measure() as after:
        head(x)[-1:]
    assert (before.flops, after.flops) == (2 * 64 * 8192, 2 * 256 * 64 * 8192)
