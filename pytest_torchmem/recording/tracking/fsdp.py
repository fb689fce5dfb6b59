"""Which parameters are a module's own under FSDP, which swaps gathered copies in and out."""

import weakref
from typing import Any

import torch
from torch import nn

from pytest_torchmem.torch_compat.distributed import fsdp_params, fsdp_tensors
from pytest_torchmem.torch_compat.modules import own_named_parameters, own_parameters


class FsdpParameters:
    """Finds a module's parameters. Ask about a sharded module before its children."""

    def __init__(self) -> None:
        # An FSDPParam holds the module, so the id is good for as long as the reference is.
        self._fsdp_params: dict[tuple[int, str], weakref.ref[Any]] = {}

    def parameters_of(self, module: nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Its own, and what FSDP holds in their place: gathered copies and unreduced gradients."""
        for part, name, fsdp_param in fsdp_params(module):
            self._fsdp_params[id(part), name] = weakref.ref(fsdp_param)
        if not self._fsdp_params:
            return own_parameters(module), []
        own, temporary = [], []
        for name, parameter in own_named_parameters(module):
            reference = self._fsdp_params.get((id(module), name))
            if fsdp_param := reference and reference():
                parameter, gathered = fsdp_tensors(fsdp_param)
                temporary += gathered
            own.append(parameter)
        return own, temporary
