"""Describing a model's inputs never raises, and runs none of the user's code."""

import dataclasses

import pytest
import torch
from torch import nn

from pytest_torchmem import measure
from pytest_torchmem.measurement import setup_of


def refuse(*args, **kwargs):
    raise KeyError


class Overrides(torch.Tensor):
    shape, dtype, numel, size = property(refuse), property(refuse), refuse, refuse


class WithoutSizes(torch.Tensor):
    __torch_dispatch__ = classmethod(refuse)

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, [2], dispatch_sizes_strides_policy="sizes")


@dataclasses.dataclass
class Guarded:
    x: torch.Tensor
    __getattribute__ = refuse


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class Metaclass(type):
    __getattr__ = __eq__ = refuse
    __hash__ = None


class Ignores(nn.Module):
    def forward(self, batch):
        return torch.ones(4)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: torch.ones(2).as_subclass(Overrides), {"input batch": "float32[2]"}),
        (WithoutSizes, {"input batch": "float32"}),
        (lambda: Guarded(torch.ones(2)), {"input batch.x": "float32[2]"}),
        (lambda: Slotted(torch.ones(2)), {"input batch.x": "float32[2]"}),
        (lambda: [Metaclass("Odd", (), {})(), torch.ones(2)], {"input batch[1]": "float32[2]"}),
    ],
)
def test_an_argument_that_refuses_to_be_read(make, inputs):
    model, batch = Ignores(), make()
    with measure() as measured:
        model(batch)
    assert setup_of(measured) == inputs
    assert measured.peak == 4 * 4
