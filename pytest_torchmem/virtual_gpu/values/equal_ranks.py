"""Collectives on CPU tensors, in a group whose other ranks hold what this one holds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.process_groups import reduction_name
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments


def answer(
    name: str,
    arguments: NamedArguments,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    place: tuple[int, int],
) -> None:
    """Writes the ``outputs`` of the ``c10d`` operator of this name. ``place`` is rank and size.

    Barriers, ``send`` and ``broadcast`` change nothing.
    """
    rank, size = place
    if "recv" in name:
        for output in outputs:
            output.zero_()  # As from NCCL's stand-in. Code may take a size from it.
    elif "alltoall" in name:
        # Each peer sends what it is sent, so that the sizes agree with the splits.
        _copy(outputs, inputs)
    elif "gather" in name and outputs:
        shares = _shares(outputs, len(inputs) * size, size)
        # Only the lists of allgather_coalesced_ are by rank first.
        by_rank = name == "c10d::allgather_coalesced_"
        _copy(shares, [*inputs] * size if by_rank else [x for x in inputs for _ in range(size)])
    elif "scatter" in name:
        _copy(outputs, _shares(inputs, len(outputs) * size, size)[rank::size])
    if "reduce" in name and arguments.get("root_rank", rank) == rank:
        for output in outputs:
            _reduce(output, reduction_name(arguments["reduce_op"]), size)


def _shares(tensors: Sequence[Tensor], count: int, size: int) -> Sequence[Tensor]:
    """One tensor for each rank, whether they were given so or as one tensor for all ranks."""
    if len(tensors) == count:
        return tensors
    return [share for one in tensors for share in one.view(size, one.numel() // size)]


def _copy(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for place, output in enumerate(outputs):
        if place < len(sources) and sources[place].numel() == output.numel():
            output.copy_(sources[place].reshape(output.shape))
        else:
            output.zero_()


def _reduce(tensor: Tensor, reduction: str, size: int) -> None:
    """The minimum, the maximum, the mean, `and` and `or` of equal values are that value."""
    if reduction == "BXOR" and size % 2 == 0:
        tensor.zero_()
    elif reduction == "SUM" and tensor.dtype is not torch.bool:
        tensor.mul_(size)
    elif reduction == "PRODUCT" and tensor.dtype is not torch.bool:
        tensor.pow_(size)
