"""``profile_lines``."""

from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from pytest_torchmem import profile_lines
from tests.support.nvml import Driver, without_driver
from tests.support.sizes import F32, MiB


def near(size):
    """The process also grows and shrinks by Python's own objects."""
    return pytest.approx(size, abs=4 * MiB)


def helper():
    made = torch.ones(100)
    return made[:]


def texts(profile):
    return [row.text for row in profile.sequential]


def test_a_tensor_and_an_array_are_found_on_their_lines():
    with profile_lines() as profile:
        small = 1 + 1
        tensor = torch.ones(64 * MiB // F32)
        array = numpy.ones(64 * MiB // 8)
        del tensor
    rows = profile.sequential
    assert [row.text.split()[:2] for row in rows] == [
        ["small", "="],
        ["tensor", "="],
        ["array", "="],
        ["del", "tensor"],
    ]
    assert [row.tensors for row in rows] == [0, 64 * MiB, 0, -64 * MiB]
    assert [row.rss for row in rows] == [near(0), near(64 * MiB), near(64 * MiB), near(-64 * MiB)]
    assert {row.lineno for row in profile.cumulative[:2]} == {rows[1].lineno, rows[2].lineno}
    assert (profile.total.tensors, profile.total.rss) == (64 * MiB, near(128 * MiB))
    assert (profile.net.tensors, profile.net.rss) == (0, near(array.nbytes))
    assert (rows[0].filename, small, profile.notes) == (__file__, 2, ())


def test_cumulative_rows_add_up_a_loop_across_many_chunks():
    kept = []
    with profile_lines() as profile:
        for _ in range(1500):
            kept.append(torch.ones(2000))
    largest = profile.cumulative[0]
    assert (largest.text, largest.tensors) == ("kept.append(torch.ones(2000))", 1500 * 2000 * F32)
    assert texts(profile).count(largest.text) == 1500


def test_the_rest_of_a_line_is_not_charged_to_the_function_that_it_called():
    with profile_lines() as profile:
        result = helper().repeat(10)
    charged = {row.text: row.tensors for row in profile.cumulative}
    assert charged == {
        "result = helper().repeat(10)": result.nbytes - 100 * F32,
        "made = torch.ones(100)": 100 * F32,
        "return made[:]": 0,
    }


def test_an_excluded_module_is_charged_to_the_line_that_called_it():
    from tests.support.workloads import feed_forward

    with profile_lines(exclude="tests.support") as profile:
        model = feed_forward()
    (row,) = profile.sequential
    assert row.tensors == sum(parameter.nbytes for parameter in model.parameters())


def test_include_reaches_into_torch():
    model = nn.Linear(4, 50)
    with profile_lines(include=["torch.nn.modules.linear"]) as profile:
        output = model(torch.ones(1, 4))
    (row,) = profile.sequential
    assert "F.linear" in row.text
    assert row.tensors == output.nbytes


def test_an_include_that_fits_nothing_is_noted():
    with profile_lines(include="no_such_module") as profile:
        helper()
    assert (profile.sequential, "No line was traced" in str(profile)) == ((), True)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("call", ["def helper():"]),
        ("return", ["return made[:]"]),
        (" Call, RETURN", ["def helper():", "return made[:]"]),
        (
            ["line", "call"],
            ["_ = helper()", "def helper():", "made = torch.ones(100)", "return made[:]"],
        ),
    ],
)
def test_events(events, expected):
    with profile_lines(events=events) as profile:
        _ = helper()
    assert texts(profile) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [({"events": "lines"}, "Did you mean 'line'"), ({"gpus": "0"}, "device indices")],
)
def test_mistyped_options(options, message):
    with pytest.raises(ValueError, match=message):
        profile_lines(**options)


@pytest.mark.parametrize("gpus", [None, [0]])
def test_without_a_driver_the_gpu_column_is_absent(monkeypatch, gpus):
    without_driver(monkeypatch)
    with profile_lines(gpus=gpus) as profile:
        helper()
    assert {profile.total.gpu, profile.net.gpu, *(row.gpu for row in profile.cumulative)} == {None}
    assert str(profile).split()[:3] == ["rss", "tensors", "line"]
    assert bool(profile.notes) == bool(gpus)


@pytest.mark.parametrize(
    ("gpus", "tells_processes", "expected"),
    [(None, True, [100, 20, 0]), (1, True, [0, 20, 0]), (None, False, [100, 20, 3])],
)
def test_gpu_memory(monkeypatch, gpus, tells_processes, expected):
    driver, emptied = Driver(monkeypatch, tells_processes=tells_processes), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    with profile_lines(gpus=gpus, include=__name__) as profile:
        driver.own[0] += 100
        driver.own[1] += 20
        driver.others[0] += 3
    assert [row.gpu for row in profile.sequential] == expected
    assert len(emptied) > len(expected)
    assert ("whole GPUs" in str(profile)) != tells_processes
    assert driver.sessions == 0


def test_gpus_are_numbered_as_torch_numbers_them(monkeypatch):
    driver = Driver(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid="second")
    )
    with profile_lines(gpus=[0], include=__name__) as profile:
        driver.own[1] += 20
    assert profile.net.gpu == 20
    with pytest.raises(ValueError, match="no GPU 1"), profile_lines(gpus=[1]):
        pass
    assert driver.sessions == 0
