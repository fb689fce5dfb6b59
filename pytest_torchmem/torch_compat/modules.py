"""What an ``nn.Module`` holds itself, read directly: its public methods are slow, or overridden."""

from typing import Any

from torch import Tensor, nn


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in module._parameters.items() if tensor is not None]


def own_named_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in module._parameters.items() if tensor is not None]


def own_buffers(module: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in module._buffers.items() if tensor is not None]


def own_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]


def state_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts of a module's parameters and buffers. A TorchScript module has none."""
    return [table for table in (module._parameters, module._buffers) if isinstance(table, dict)]


def has_forward_hooks(model: nn.Module) -> bool:
    shared = nn.modules.module
    return bool(shared._global_forward_hooks or shared._global_forward_pre_hooks) or any(
        module._forward_hooks or module._forward_pre_hooks for module in model.modules()
    )
