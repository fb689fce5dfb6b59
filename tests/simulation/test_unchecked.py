"""An operator that may take other memory on a GPU is named, with its line."""

import inspect

import pytest
import torch
from torch.nn import functional

from pytest_torchmem import measure, simulate


@torch.library.custom_op("torchmem_tests::doubled", mutates_args=())
def doubled(data: torch.Tensor) -> torch.Tensor:
    return 2 * data


doubled.register_fake(torch.empty_like)


def named(compute, side=512):
    with simulate():
        data = torch.empty(side, side, device="cuda", requires_grad=True)
        with measure() as step:
            compute(data).sum().backward() if compute is not doubled else compute(data)
    return [note for note in step.notes if note.code == "unchecked-operator"]


@pytest.mark.parametrize(
    ("compute", "name"),
    [
        (lambda x: torch.linalg.inv_ex(x)[0], "aten::linalg_inv_ex"),
        (lambda x: x.t().cummax(0)[0], "aten::cummax"),
        (lambda x: functional.group_norm(x, 2), "aten::native_group_norm"),
        (lambda x: x.prod(), "ProdBackward0"),
    ],
)
def test_it_is_named_once_with_the_line_of_its_forward_pass(compute, name):
    (note,) = named(compute)
    assert note.startswith(f"{name} at ")
    assert f"test_unchecked.py:{inspect.getsourcelines(compute)[1]} " in note
    assert "--torchmem-gpu" in note


def test_an_operator_of_the_users_is_named():
    assert [note.split()[0] for note in named(doubled)] == ["torchmem_tests::doubled"]


@pytest.mark.parametrize("compute", [lambda x: x.cummax(0)[0], lambda x: (x @ x.t()).softmax(0)])
def test_a_checked_call_is_not(compute):
    assert named(compute) == []


def test_nor_is_one_on_less_than_a_mebibyte():
    assert named(lambda x: x.prod(), side=511) == []
