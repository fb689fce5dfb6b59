"""Finds the tensors of an optimizer, whether it is torch's or anyone else's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pytest_torchmem.recording.tracking.containers import tensors_in

_State = list[tuple[object, list[torch.Tensor]]]
"""Tensors, with the parameter that they belong to where that is known."""


def has_step(value: object) -> bool:
    return callable(getattr(type(value), "step", None)) and not isinstance(value, nn.Module)


def is_optimizer(value: object) -> bool:
    """Stricter than `has_step`, which schedulers and environments pass too."""
    return has_step(value) and hasattr(type(value), "zero_grad")


def parameters_and_state(optimizer: Any) -> tuple[list[torch.Tensor], _State]:
    package = type(optimizer).__module__.partition(".")[0]

    # Not every object: an optimizer may refer to its trainer, and so to a whole data set.
    def is_part(value: object) -> bool:
        return is_optimizer(value) or type(value).__module__.partition(".")[0] == package

    attributes = dict(getattr(optimizer, "__dict__", {}))
    state: _State = []
    if isinstance(attributes.get("state"), Mapping):
        state += [
            (parameter, tensors_in(entry, opens=lambda value: True))
            for parameter, entry in attributes.pop("state").items()
        ]
    groups = getattr(optimizer, "param_groups", ())
    parameters = {id(tensor): tensor for group in groups for tensor in tensors_in(group["params"])}
    rest = []
    for tensor in tensors_in(attributes, opens=is_part):
        if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            parameters[id(tensor)] = tensor
        elif id(tensor) not in parameters:
            rest.append(tensor)
    return list(parameters.values()), [*state, (None, rest)]


def are_master_copies(unowned: Sequence[torch.Tensor], unstepped: Sequence[torch.Tensor]) -> bool:
    """Whether an optimizer's parameters that no module owns are master copies of a module's.

    If not, they are weights in their own right: a soft prompt, or a model without modules.
    """
    if sum(tensor.numel() for tensor in unowned) == sum(tensor.numel() for tensor in unstepped):
        return True
    kinds = {tensor.shape: (tensor.dtype, tensor.device) for tensor in unstepped}
    return any(t.shape in kinds and kinds[t.shape] != (t.dtype, t.device) for t in unowned)
