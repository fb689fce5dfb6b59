"""Every equivalent, by its operator's name.

An equivalent gets the operator's arguments by name, with CPU tensors, and a ``generator`` if it is
random. It returns the results in order: a tensor, a number to fill one with, or ``None`` to leave
it made up.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.virtual_gpu.values.equivalents import (
    attention,
    convolution,
    normalization,
    recurrent,
)

aten = torch.ops.aten


def dropout(input: Tensor, p: float, train: bool | None, generator: torch.Generator) -> Any:
    """The CPU's kernel would draw from the user's CPU generator."""
    keep = 1.0 if train is False else 1 - p
    mask = input.new_empty(input.shape, dtype=torch.bool).bernoulli_(keep, generator=generator)
    return input * mask * (1 / keep if keep else 0), mask


def embedding_bag(**given: Any) -> Any:
    """The CPU leaves out the bag of each index where its own backward can do without."""
    output, bags, sizes, largest = aten._embedding_bag(**given)
    if not bags.numel():
        places = torch.arange(len(given["indices"]), device="cpu")
        bags = torch.bucketize(places, given["offsets"], right=True) - 1
    return output, bags, sizes if len(sizes) == len(given["offsets"]) else 0, largest


def histc(self: Tensor, bins: int, **given: Any) -> Tensor:
    """Only CUDA counts integers, as routers do to size each expert's group."""
    exact = self if self.is_floating_point() else self.double()
    return exact.histc(bins, given["min"], given["max"])


def _product(operator: Any, *names: str) -> Callable[..., Any]:
    """Only CUDA takes an ``out_dtype``. Half precision has been widened already."""

    def product(**given: Any) -> Any:
        scales = {name: given[name] for name in ("beta", "alpha") if name in given}
        return operator(*(given[name] for name in names), **scales)

    return product


def grouped_mm(self: Tensor, mat2: Tensor, offs: Tensor | None, **_: Any) -> Tensor:
    """A 2-D operand is cut into groups at the offsets; a 3-D one has a matrix for each group."""
    if offs is None:
        return self @ mat2
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if self.ndim == mat2.ndim:
        return torch.stack([self[:, group] @ mat2[group] for group in groups])
    result = self.new_zeros(self.shape[-2], mat2.shape[-1])
    for number, group in enumerate(groups):
        if self.ndim == 2:
            result[group] = self[group] @ mat2[number]
        else:
            result[:, group] = self[number] @ mat2[:, group]
    return result


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **attention.EQUIVALENTS,
    **convolution.EQUIVALENTS,
    **normalization.EQUIVALENTS,
    **recurrent.EQUIVALENTS,
    "_embedding_bag": embedding_bag,
    "native_dropout": dropout,
    "mm": _product(aten.mm, "self", "mat2"),
    "bmm": _product(aten.bmm, "self", "mat2"),
    "addmm": _product(aten.addmm, "self", "mat1", "mat2"),
    "baddbmm": _product(aten.baddbmm, "self", "batch1", "batch2"),
    "histc": histc,
    "_grouped_mm": grouped_mm,
    # The CPU's forward fills a buffer for its backward, which CUDA leaves empty.
    "log_sigmoid_backward": lambda grad_output, self, **_: grad_output * (-self).sigmoid(),
}
