"""Finds the models that tensors belong to. A tensor does not know, so the heap is searched."""

import gc
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from pytest_torchmem.torch_compat.modules import is_whole, own_buffers, own_parameters


def owners_of(tensors: Sequence[Tensor]) -> tuple[list[nn.Module], list[Tensor]]:
    """The models that hold these parameters and buffers, and the tensors that none holds."""
    modules = [one for one in gc.get_objects() if issubclass(type(one), nn.Module)]
    wanted = {id(tensor): tensor for tensor in tensors}
    holders = []
    for module in filter(is_whole, modules):
        held = set(map(id, _state_of(module)))
        if used := len(held & wanted.keys()):
            # The one with most of them and least else. Of equals the outermost, as it was built.
            rank = (-used, len(held), hasattr(module, "_orig_mod"), -len(list(module.modules())))
            holders.append((rank, module, held))
    models = []
    for _, module, held in sorted(holders, key=lambda holder: holder[0]):
        if held & wanted.keys():
            models.append(module)
            wanted = {key: tensor for key, tensor in wanted.items() if key not in held}
    return models, list(wanted.values())


def _state_of(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        yield from own_parameters(module)
        yield from own_buffers(module)
