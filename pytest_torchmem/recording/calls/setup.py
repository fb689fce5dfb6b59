"""Describes a model's inputs, torch's modes and an optimizer, without running the user's code."""

import dataclasses
import inspect
from collections import UserDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import prod
from types import FrameType, FunctionType, MemberDescriptorType
from typing import Any

import torch
from torch import nn

from pytest_torchmem.events import OutermostCall, SetupFact
from pytest_torchmem.recording.tracing.frame_locals import call_arguments
from pytest_torchmem.torch_compat.modes import without_torch_function

_MOST_TENSORS = 8
_MOST_ITEMS = 32
_DEEPEST = 2
_DTYPE = inspect.getattr_static(torch.Tensor, "dtype")  # A subclass may override it.
# Those of torch's optimizers that decide which state and temporaries there are.
_OPTIMIZER_FLAGS = ("amsgrad", "capturable", "centered", "differentiable", "fused", "momentum")


def gradient_mode() -> str:
    if torch.is_grad_enabled():
        return "on"
    return "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"


def outermost_call(layer: int, module: nn.Module, frame: FrameType) -> OutermostCall:
    """``frame`` is that of the module's ``__call__`` or ``forward``."""
    (_, *positional), keywords = call_arguments(frame)
    names = _parameters_of(module)
    names += [f"argument {number + 1}" for number in range(len(names), len(positional))]
    arguments = zip(names, positional, strict=False)
    found = (one for name, value in (*arguments, *keywords.items()) for one in _named(name, value))
    tensors = list(islice(found, _MOST_TENSORS))
    with without_torch_function():
        shapes = [(name, tensor, _shape_of(tensor)) for name, tensor in tensors]
        inputs = tuple((name, _describe(tensor, shape)) for name, tensor, shape in shapes)
    size = sum(_elements(shape) for _, _, shape in shapes)
    modes = (
        ("gradient mode", gradient_mode()),
        ("mode", "train()" if vars(module).get("training", True) else "eval()"),
        ("autocast", _autocast()),
    )
    return OutermostCall(layer, inputs, size, modes)


def _parameters_of(module: nn.Module) -> list[str]:
    """Those of ``forward``, under any decorators, that follow ``self`` and can be positional."""
    with suppress(Exception):  # A descriptor or a decorator may do anything.
        if type(forward := type(module).forward) is FunctionType:
            code = getattr(inspect.unwrap(forward), "__code__", forward.__code__)
            return list(code.co_varnames[1 : code.co_argcount])
    return []


def tracked_facts(tracked: Iterable[object]) -> list[SetupFact]:
    """For code without modules, what the user passes to ``measure`` stands for its inputs."""
    data = [
        one
        for one in tracked
        if isinstance(one, torch.Tensor) and not isinstance(one, nn.Parameter)
    ]
    with without_torch_function():
        return [
            SetupFact(f"tracked tensor {number}", _describe(one, _shape_of(one)), is_constant=True)
            for number, one in enumerate(data[:_MOST_TENSORS], start=1)
        ]


def optimizer_fact(optimizer: object) -> SetupFact:
    groups = getattr(optimizer, "__dict__", {}).get("param_groups")
    flags = set()
    for group in groups if type(groups) is list else ():
        if isinstance(group, dict):
            flags |= {flag for flag in _OPTIMIZER_FLAGS if _is_set(group.get(flag))}
            if type(foreach := group.get("foreach")) is bool:
                flags.add(f"foreach={foreach}")
    details = f"({', '.join(sorted(flags))})" if flags else ""
    return SetupFact("optimizer", type(optimizer).__name__ + details)


def _is_set(value: object) -> bool:
    return isinstance(value, int | float) and bool(value)


def _autocast() -> str:
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            cache = "" if torch.is_autocast_cache_enabled() else " without its cache"
            return _name_of(torch.get_autocast_dtype(device)) + cache
    return "off"


def _named(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if issubclass(type(value), torch.Tensor):
        yield name, value
    elif depth < _DEEPEST:
        parts = []
        # A metaclass may raise, or another thread may change the container. It is only a hint.
        with suppress(Exception):
            parts = list(islice(_parts_of(value), _MOST_ITEMS))
        for suffix, part in parts:
            yield from _named(name + suffix, part, depth + 1)


def _parts_of(value: Any) -> Iterable[tuple[str, object]]:
    """By the built-in classes' methods, since a subclass's own may do anything."""
    if issubclass(type(value), UserDict):
        value = object.__getattribute__(value, "__dict__").get("data")
    kind = type(value)
    if issubclass(kind, dict):
        return ((f"[{key!r}]", one) for key, one in dict.items(value) if type(key) in (str, int))
    if issubclass(kind, list | tuple):
        items = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
        return ((f"[{index}]", one) for index, one in enumerate(items))
    if dataclasses.is_dataclass(kind):
        return ((f".{key}", one) for key, one in _fields_of(value))
    return ()


def _fields_of(value: Any) -> Iterator[tuple[str, object]]:
    for field in dataclasses.fields(type(value)):
        if type(slot := getattr(type(value), field.name, None)) is MemberDescriptorType:
            with suppress(AttributeError):
                yield field.name, slot.__get__(value)
    with suppress(AttributeError):
        yield from object.__getattribute__(value, "__dict__").items()


def _shape_of(tensor: torch.Tensor) -> torch.Size | None:
    # TorchScript's tracer would put our reading of the shape into the user's graph.
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    with suppress(Exception):  # A subclass may answer in __torch_dispatch__, or refuse to.
        if not (is_traced or tensor.is_nested or nn.parameter.is_lazy(tensor)):
            return torch.Tensor.size(tensor)
    return None


def _describe(tensor: torch.Tensor, shape: torch.Size | None) -> str:
    return _name_of(_DTYPE.__get__(tensor)) + ("" if shape is None else str(list(shape)))


def _elements(shape: torch.Size | None) -> int:
    # Comparing a symbolic size would add a guard to the graph that is being traced.
    is_known = shape is not None and all(type(size) is int for size in shape)
    return prod(shape or ()) if is_known else 0


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
