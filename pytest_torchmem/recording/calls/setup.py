"""Describes a model's inputs, torch's modes and an optimizer, without running the user's code."""

import dataclasses
import inspect
from collections import UserDict
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn

from pytest_torchmem.events import OutermostCall, SetupFact
from pytest_torchmem.recording.tracing.frame_locals import call_arguments
from pytest_torchmem.torch_compat.modes import without_torch_function

_MOST_TENSORS = 8
_MOST_ITEMS = 32
_DEEPEST = 2
# Those of torch's optimizers that decide which state and temporaries there are.
_OPTIMIZER_FLAGS = ("amsgrad", "capturable", "centered", "differentiable", "fused", "momentum")


def gradient_mode() -> str:
    if torch.is_grad_enabled():
        return "on"
    return "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"


def outermost_call(layer: int, module: nn.Module, frame: FrameType) -> OutermostCall:
    """``frame`` is that of the module's ``__call__`` or ``forward``."""
    (_, *positional), keywords = call_arguments(frame)
    names = _parameters_of(getattr(type(module), "forward", None))
    names += [f"argument {number + 1}" for number in range(len(names), len(positional))]
    arguments = zip(names, positional, strict=False)
    found = (one for name, value in (*arguments, *keywords.items()) for one in _named(name, value))
    tensors = list(islice(found, _MOST_TENSORS))
    with without_torch_function():
        inputs = tuple((name, _describe(tensor)) for name, tensor in tensors)
        size = sum(_elements(tensor) for _, tensor in tensors)
    modes = (
        ("gradient mode", gradient_mode()),
        ("mode", "train()" if vars(module).get("training", True) else "eval()"),
        ("autocast", _autocast()),
    )
    return OutermostCall(layer, inputs, size, modes)


def _parameters_of(forward: object) -> list[str]:
    """Those after ``self`` that can be positional, of the function under any decorators."""
    if type(forward) is not FunctionType:
        return []
    code = getattr(inspect.unwrap(forward), "__code__", forward.__code__)
    return list(code.co_varnames[1 : code.co_argcount])


def tracked_facts(tracked: Iterable[object]) -> list[SetupFact]:
    """For code without modules, what the user passes to ``measure`` stands for its inputs."""
    data = [
        one
        for one in tracked
        if isinstance(one, torch.Tensor) and not isinstance(one, nn.Parameter)
    ]
    with without_torch_function():
        return [
            SetupFact(f"tracked tensor {number}", _describe(tensor), is_constant=True)
            for number, tensor in enumerate(data[:_MOST_TENSORS], start=1)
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
    """By the built-in classes' methods, since a subclass's own may do anything."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield name, value
        return
    if depth == _DEEPEST:
        return
    parts: Iterator[tuple[str, object]] = iter(())
    if issubclass(kind, UserDict):
        value = vars(value).get("data", {})
    if issubclass(type(value), dict):
        parts = ((f"[{key!r}]", one) for key, one in dict.items(value) if type(key) in (str, int))
    elif issubclass(kind, list | tuple):
        items = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
        parts = ((f"[{index}]", one) for index, one in enumerate(items))
    elif dataclasses.is_dataclass(kind):
        parts = ((f".{key}", one) for key, one in getattr(value, "__dict__", {}).items())
    for suffix, part in islice(parts, _MOST_ITEMS):
        yield from _named(name + suffix, part, depth + 1)


def _describe(tensor: torch.Tensor) -> str:
    return f"{_name_of(tensor.dtype)}{list(tensor.shape) if _has_shape(tensor) else ''}"


def _elements(tensor: torch.Tensor) -> int:
    count = tensor.numel() if _has_shape(tensor) else 0
    # Comparing a symbolic size would add a guard to the graph that is being traced.
    return count if type(count) is int else 0


def _has_shape(tensor: torch.Tensor) -> bool:
    # TorchScript's tracer would put our reading of the shape into the user's graph.
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (is_traced or tensor.is_nested or nn.parameter.is_lazy(tensor))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
