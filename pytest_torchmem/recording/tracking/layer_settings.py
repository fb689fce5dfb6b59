"""A layer's simple settings, which let a failure say how the layer was changed."""

import math
import os

import torch
from torch import nn

from pytest_torchmem.events import LayerSetting
from pytest_torchmem.torch_compat.modules import own_parameters

_LONGEST_TEXT = 40
_LONGEST_TUPLE = 6


def settings_of(
    module: nn.Module, parameters: list[torch.Tensor] | None = None
) -> dict[str, LayerSetting]:
    settings = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training" and _is_simple(value)
    }
    if parameters := parameters or own_parameters(module):
        settings["dtype"] = str(parameters[0].dtype).removeprefix("torch.")
        if not any(parameter.requires_grad for parameter in parameters):
            settings["frozen"] = True
    return settings


def _is_simple(value: object) -> bool:
    """Whether the value reads well in JSON and is unlikely to differ between machines."""
    if type(value) is tuple:
        return len(value) <= _LONGEST_TUPLE and all(type(part) is int for part in value)
    if type(value) is str:
        return len(value) <= _LONGEST_TEXT and "/" not in value and os.sep not in value
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in (bool, int)
