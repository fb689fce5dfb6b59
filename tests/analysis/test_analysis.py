"""The analysis on events written by hand, with no torch behind them."""

import pytest

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.events import (
    Allocate,
    Arguments,
    End,
    Free,
    Holder,
    Holdings,
    Operator,
    Role,
    Storage,
    StorageDied,
)


def analyse(*chunks, timeline=False):
    analysis = Analysis(flops=True, timeline=timeline)
    for chunk in chunks:
        analysis.feed(chunk)
    return analysis.measurement("step", analysis.step_figures())


def operator(name, *inside, arguments=None):
    return [Operator(name, arguments=arguments), *inside, End()]


def test_what_a_kernel_frees_before_it_returns_is_workspace():
    workspace = operator("aten::empty", Allocate("cpu", 1, 700))
    result = analyse(operator("aten::sum", *workspace, Allocate("cpu", 2, 30), Free("cpu", 1)))
    assert (result.peak, result.workspace) == (30, 700)


def test_a_result_that_an_outer_operator_frees_is_no_workspace():
    inner = operator("aten::exp", Allocate("cpu", 1, 700))
    result = analyse(operator("aten::sum", *inner, Allocate("cpu", 2, 30), Free("cpu", 1)))
    assert (result.peak, result.workspace) == (730, 0)


def test_frees_of_unknown_tensors_change_nothing():
    result = analyse([Free("cpu", 9), Allocate("cpu", 1, 100)], [Free("cpu", 8)])
    assert (result.peak, result.retained) == (100, 100)


def test_a_tracked_storage_counts_from_the_start_until_it_dies():
    storage = Storage("cpu", 1, 500)
    result = analyse(
        [Allocate("cpu", 2, 100), Free("cpu", 2)],
        [Holdings({Holder(0, Role.WEIGHTS, None): (storage,)}), StorageDied(storage)],
        [Allocate("cpu", 1, 550)],
    )
    assert (result.peak, result.weights, result.retained) == (600, 500, 550)


def test_the_figures_describe_the_fullest_accelerator():
    result = analyse(
        [Allocate("cpu", 1, 900), Allocate("cuda:0", 1, 10), Allocate("cuda:1", 1, 20)]
    )
    assert (result.device, result.peak) == ("cuda:1", 20)
    peaks = {name: device.peak for name, device in result.devices.items()}
    assert peaks == {"cpu": 900, "cuda:0": 10, "cuda:1": 20}


QUERY, KEY = (2, 4, 16, 8), (2, 4, 32, 8)
BY_POSITION = (2, 16, 4, 8), (2, 32, 4, 8), (2, 32, 4, 8)
SCORES = 2 * (2 * 4) * 16 * 32 * 8
LSTM = (5, 3, 10), [(80, 10), (80, 20), (80,), (80,)]


@pytest.mark.parametrize(
    ("name", "arguments", "flops"),
    [
        ("_scaled_dot_product_flash_attention", (QUERY, KEY, KEY), 2 * SCORES),
        ("_scaled_dot_product_efficient_attention", (QUERY, KEY, KEY), 2 * SCORES),
        ("_scaled_dot_product_cudnn_attention_backward", (QUERY, QUERY, KEY, KEY), 5 * SCORES),
        ("_flash_attention_forward", (*BY_POSITION, None), 2 * SCORES),
        ("_efficient_attention_forward", (*BY_POSITION, None, None), 2 * SCORES),
        ("_cudnn_rnn", LSTM, 2 * 5 * 3 * 80 * 30),
        ("_cudnn_rnn_backward", (*LSTM, [True] * 4), 2 * 2 * 5 * 3 * 80 * 30),
        ("_scaled_mm", ((16, 32), (32, 8)), 2 * 16 * 32 * 8),
        ("_grouped_mm", ((16, 32), (4, 32, 8)), 2 * 16 * 32 * 8),
        ("_grouped_mm", ((4, 16, 32), (4, 32, 8)), 2 * 4 * 16 * 32 * 8),
    ],
)
def test_kernels_that_only_a_gpu_has(name, arguments, flops):
    arguments = Arguments(arguments, device="cuda:0")
    result = analyse(operator(f"aten::{name}", Allocate("cuda:0", 1, 512), arguments=arguments))
    assert (result.flops, result.uncounted) == (flops, ())


def test_packed_sequences_are_named_since_their_lengths_are_data():
    arguments = Arguments((*BY_POSITION, (3,)), device="cuda:0")
    name = "aten::_flash_attention_forward"
    result = analyse(operator(name, Allocate("cuda:0", 1, 512), arguments=arguments))
    assert (result.flops, result.uncounted) == (0, (name,))
