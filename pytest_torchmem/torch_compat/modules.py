"""What an ``nn.Module`` holds itself, read directly: its public methods are slow, or overridden."""

from typing import Any, TypeGuard

from torch import Tensor, nn


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in module._parameters.items() if tensor is not None]


def own_named_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in module._parameters.items() if tensor is not None]


def own_buffers(module: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in module._buffers.items() if tensor is not None]


def own_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]


def has_own_tensor(module: nn.Module, name: object) -> bool:
    """For any module, even one whose ``__init__`` has not run."""
    tables = (vars(module).get("_parameters"), vars(module).get("_buffers"))
    return any(isinstance(table, dict) and table.get(name) is not None for table in tables)


def is_whole(module: nn.Module) -> bool:
    return {"_parameters", "_buffers", "_modules"} <= vars(module).keys()


def is_module_state(value: object) -> TypeGuard[Tensor]:
    """For an input of a compiled graph. Dynamo marks the buffers that it has seen."""
    return isinstance(value, nn.Parameter) or (
        isinstance(value, Tensor) and "_dynamo_static_input_type" in vars(value)
    )


def state_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts of a module's parameters and buffers. A TorchScript module has none."""
    return [table for table in (module._parameters, module._buffers) if isinstance(table, dict)]


def has_forward_hooks(model: nn.Module) -> bool:
    shared = nn.modules.module
    return bool(shared._global_forward_hooks or shared._global_forward_pre_hooks) or any(
        module._forward_hooks or module._forward_pre_hooks for module in model.modules()
    )
