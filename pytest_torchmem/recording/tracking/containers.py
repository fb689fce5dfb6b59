"""Finding tensors, modules and optimizers inside other values."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, ValuesView
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import nn

_COLLECTIONS = (list, tuple, set, frozenset, deque, ValuesView)
# Checked first for speed: they are most of an operator's arguments and an optimizer's state.
_SIMPLE = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.Tensor, nn.Parameter}
_NOT_CONTAINERS = (torch.Tensor, nn.Module, type, ModuleType, FunctionType)
_Opens: TypeAlias = Callable[[object], bool] | None


def leaves(root: object, opens: _Opens = None) -> Iterator[Any]:
    """What nested containers hold, in order. ``opens`` picks other objects to look inside."""
    seen: dict[int, object] = {}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if type(value) in _SIMPLE or (inside := contents(value, opens)) is None:
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            waiting += [part for _, part in reversed(inside)]


def tensors_in(root: object, opens: _Opens = None) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(root, opens) if isinstance(leaf, torch.Tensor)]


def named_tensors(
    value: object, name: str, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in nested containers, named by the indices and keys that lead to it."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif id(value) not in above:
        for key, part in contents(value) or ():
            yield from named_tensors(part, f"{name}.{key}", (*above, id(value)))


def contents(value: Any, opens: _Opens = None) -> list[tuple[object, object]] | None:
    """What a container holds, by index, key or attribute; ``None`` for anything else."""
    if isinstance(value, _NOT_CONTAINERS):
        return None
    if isinstance(value, _COLLECTIONS):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace) or (opens and opens(value)):
        slots = [
            (name, getattr(value, name, None))
            for kind in type(value).__mro__
            if "__slots__" in vars(kind)
            for name, member in vars(kind).items()
            if isinstance(member, MemberDescriptorType)
        ]
        return [*getattr(value, "__dict__", {}).items(), *slots] or None
    return None


def as_shapes(value: Any) -> Any:
    """The value with each tensor in it replaced by its shape."""
    if isinstance(value, torch.Tensor):
        return None if value.is_nested else value.shape
    if type(value) in (list, tuple):
        return type(value)(map(as_shapes, value))
    if type(value) is dict:
        return {key: as_shapes(part) for key, part in value.items()}
    return value
