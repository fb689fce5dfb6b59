"""Every tensor of the block counts as GPU memory. Where that may be wrong, a note says so."""

import pytest
import torch
from torch import nn

from pytest_torchmem import measure, simulate
from tests.support.sizes import F32, MiB


def codes(step):
    return [note.code for note in step.notes[1:]]


@pytest.mark.parametrize(
    "batch_of",
    [
        lambda data: data[:8].cuda(),
        lambda data: data[torch.arange(8)].to("cuda"),
        lambda data: torch.empty(8, 256, device="cuda").copy_(data[:8]),
    ],
)
def test_a_dataset_that_stays_on_the_host_is_named(batch_of):
    with simulate():
        model, dataset = nn.Linear(256, 1024).cuda(), torch.randn(4096, 256)
        with measure() as step:
            model(batch := batch_of(dataset))
    line = test_a_dataset_that_stays_on_the_host_is_named.__code__.co_firstlineno + 10
    assert codes(step) == ["maybe-on-host"]
    assert f"test_placement.py:{line} made 4.0 MiB" in step.notes[1]
    assert step.retained == batch.nbytes == 8 * 256 * F32


def test_what_is_moved_or_used_on_the_gpu_needs_no_note():
    with simulate():
        model, x = nn.Linear(1024, 1024).to("cuda"), torch.randn(1024, 1024).cuda()
        torch.empty(8 * MiB)  # Gone before the step.
        with measure() as step:
            mask = torch.ones(1024, 1024, device=x.device).tril()
            (model(x) * mask).to(x.device).sum().backward()
    assert codes(step) == []


@pytest.mark.parametrize("pin_memory", [False, True])
def test_saving_activations_on_the_host_is_noted(pin_memory):
    with simulate(), measure() as step, torch.autograd.graph.save_on_cpu(pin_memory):
        torch.randn(8, device="cuda", requires_grad=True).exp().sum().backward()
    assert codes(step) == ["offloading"]


@pytest.mark.parametrize(("start", "expected"), [("cuda", ["offloading"]), ("cpu", [])])
def test_a_move_to_a_device_object_is_offloading_only_from_the_gpu(start, expected):
    with simulate(), measure() as step:
        nn.Linear(4, 4, device=start).to(torch.device("cpu"))
    assert codes(step) == expected
