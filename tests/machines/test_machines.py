"""Figures are the same at any thread count and instruction set, or say what they depend on."""

import pytest
import torch
from torch import nn

from pytest_torchmem import measure
from pytest_torchmem.measurement import depends_on
from tests.machines.sweep import INSTRUCTION_SETS, sweep, unexplained
from tests.support.sizes import F32


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "least"), [("layers", 200), ("modules", 1000), ("operators", 4000)]
)
def test_every_difference_between_machines_is_explained(kind, least, tmp_path):
    found = sweep(kind, INSTRUCTION_SETS, tmp_path)
    assert (len(found) >= least, unexplained(found)) == (True, {})


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, F32), (torch.bfloat16, 2)], ids=["fp32", "bf16"]
)
def test_a_grouped_convolution_is_one_kernel(threads, monkeypatch, count, onednn, dtype, size):
    threads(count)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    model = nn.Conv2d(8, 32, 1, groups=4, bias=False, dtype=dtype)
    images = torch.ones(4, 8, 14, 14, dtype=dtype, requires_grad=True)
    gradient = torch.ones(4, 32, 14, 14, dtype=dtype)
    with measure() as step:
        model(images).backward(gradient)
    assert step.peak == (2 * 32 * 2 + 4 * (32 + 8) * 14 * 14) * size


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("product", [torch.bmm, lambda a, b: torch.baddbmm(b, a, b)])
def test_so_is_a_batched_product(monkeypatch, onednn, product):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    dense = torch.ones(8, 64, 64, dtype=torch.bfloat16)
    for strided in (dense.view(64, 8, 64).transpose(0, 1), dense[0, 0, 0].expand(8, 64, 64)):
        with measure() as step:
            product(strided, dense)
        assert step.peak == dense.nbytes


@pytest.mark.parametrize(
    ("build", "shape", "facts"),
    [
        (lambda: nn.LSTM(8, 8), (2, 8), []),
        (lambda: nn.LSTM(8, 8).bfloat16(), (2, 8), ["instruction set"]),
        (lambda: nn.Conv3d(4, 4, 2), (1, 4, 2, 2, 2), []),
        (
            lambda: nn.Conv3d(4, 4, 2).to(memory_format=torch.channels_last_3d),
            (1, 4, 2, 2, 2),
            ["instruction set", "thread count"],
        ),
    ],
)
def test_what_remains_has_a_note_and_goes_into_the_baseline(build, shape, facts):
    model = build()
    with measure() as step:
        model(torch.ones(shape, dtype=next(model.parameters()).dtype))
    assert list(depends_on(step)) == facts
    assert [note.code for note in step.notes] == ["machine-dependent"] * bool(facts)
