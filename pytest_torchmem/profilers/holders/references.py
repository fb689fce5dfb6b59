"""Follows references from the user's variables, and writes each way as the user would type it.

Nothing here calls a method of the objects that it meets: they may be mocks or lazy proxies.
"""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from inspect import CO_OPTIMIZED
from types import (
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any

import torch

from pytest_torchmem.recording.tracing.frame_locals import read_running_locals

_LEAVES = frozenset((int, float, complex, bool, str, bytes, type(None), range))
# These lead to everything, and to nothing that the user has stored.
_CLOSED_PACKAGES = ("pytest_torchmem", "_pytest", "pluggy", "coverage", "builtins.code")
# It keeps the arguments of each logging call until the test ends.
_OPEN_CLASS = "LogCaptureHandler"
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_LONGEST_KEY = 40


class ReferenceSearch:
    """Breadth first, so the way to each tensor is a shortest one from the earliest roots."""

    def __init__(self) -> None:
        self._parents: dict[int, tuple[object, object]] = {}
        """For each object: itself, which keeps its id unique, and what refers to it."""
        self._names: dict[int, str] = {}
        self._waiting: deque[object] = deque()

    def start_from(self, roots: Iterable[tuple[str, object]]) -> None:
        for name, root in roots:
            if id(root) not in self._parents and type(root) not in _LEAVES:
                self._parents[id(root)], self._names[id(root)] = (root, None), name
                self._waiting.append(root)

    def tensors(self, most_objects: int) -> Iterator[torch.Tensor]:
        """Goes on until it has met so many objects in all."""
        parents, waiting = self._parents, self._waiting
        while waiting and len(parents) - len(waiting) < most_objects:
            value = waiting.popleft()
            if issubclass(type(value), torch.Tensor):
                yield value  # type: ignore[misc]
            for part in _referents(value):
                if type(part) not in _LEAVES and id(part) not in parents:
                    parents[id(part)] = part, value
                    waiting.append(part)

    def variables_on(self, value: object) -> list[str]:
        """The names by which functions know the objects on the way, as parameters or locals."""
        chain = self._chain_to(value)
        on_the_way = set(map(id, chain))
        variables = (item for one in chain for item in _variables_of(one).items())
        return [name for name, one in variables if id(one) in on_the_way]

    def _chain_to(self, value: object) -> list[object]:
        chain = [value]
        while id(chain[-1]) not in self._names:
            chain.append(self._parents[id(chain[-1])][1])
        return chain

    def path_to(self, value: object) -> str:
        chain = self._chain_to(value)
        path, table = self._names[id(chain[-1])], ""
        while len(chain) > 1:
            parent, child = chain.pop(), chain[-1]
            step = ".__dict__" if _is_namespace_of(parent, child) else _step(parent, child, table)
            # The keys of these dictionaries are written as attributes.
            table = step if step[1:] in (*_MODULE_TABLES, "__dict__") else ""
            if type(parent) is FunctionType and (name := _variable_of(parent, child)):
                path = name
            elif child is type(parent):
                path = _class_name(child)
            elif not table:
                path += step
        return path


def _referents(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return gc.get_referents(value)
    if issubclass(kind, ModuleType):
        return ()
    # An exception that is kept has the frames through which it passed.
    if kind is FrameType:
        names = value.f_globals, value.f_builtins
        parts = gc.get_referents(value) if _is_open(value) else ()
        return [p for p in parts if type(p) is not FrameType and all(p is not n for n in names)]
    if kind is FunctionType:
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value))
    owner = value if issubclass(kind, type) else kind
    package = str(type.__getattribute__(owner, "__module__"))
    if package.startswith(_CLOSED_PACKAGES) and _class_name(owner) != _OPEN_CLASS:
        return ()
    # What Tensor.numpy() returns is not known to the collector.
    if kind.__name__ == "ndarray" and kind.__module__ == "numpy":
        return (value.base,)
    return gc.get_referents(value)


def _variables_of(value: Any) -> dict[str, object]:
    """A function's default arguments, or the locals of a frame or a generator."""
    if type(value) is FunctionType:
        names = value.__code__.co_varnames[: value.__code__.co_argcount]
        defaults = zip(reversed(names), reversed(value.__defaults__ or ()), strict=False)
        return dict(defaults) | (value.__kwdefaults__ or {})
    frame = value.gi_frame if type(value) is GeneratorType else value
    return read_running_locals(frame) if type(frame) is FrameType and _is_open(frame) else {}


def _is_open(frame: FrameType) -> bool:
    is_function = bool(frame.f_code.co_flags & CO_OPTIMIZED)
    return is_function and not str(frame.f_globals.get("__name__")).startswith(_CLOSED_PACKAGES)


def _class_name(kind: object) -> str:
    return str(type.__getattribute__(kind, "__name__"))


def _variable_of(function: FunctionType, cell: object) -> str:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    owner = function.__qualname__.rpartition(".<locals>.")[2]
    return next((f"<closure of {owner}>.{name}" for name, one in cells if one is cell), "")


def _attributes_of(value: object) -> dict[str, object]:
    with suppress(AttributeError, TypeError):
        if type(attributes := object.__getattribute__(value, "__dict__")) is dict:
            return attributes
    return {}


def _is_namespace_of(parent: object, child: object) -> bool:
    if type(child) is not dict:
        return False
    # A class shows its dictionary only through a proxy.
    return (
        "__module__" in child
        if issubclass(type(parent), type)
        else (child is _attributes_of(parent))
    )


def _attribute(name: object, table: str) -> str:
    is_name = type(name) is str and name.isidentifier()
    return f".{name}" if is_name else f"{table}[{_key_text(name)}]"


def _step(parent: Any, child: object, table: str) -> str:
    """``table`` is the step that has led to ``parent``, if its keys are attributes."""
    kind = type(parent)
    if kind is CellType:
        return ""
    if kind in (FrameType, GeneratorType):
        return _local_step(parent, child)
    for name, value in _attributes_of(parent).items():
        if value is child:
            return _attribute(name, ".__dict__")
    if issubclass(kind, dict):
        for key, value in dict.items(parent):
            if value is child:
                if table == "._modules" and type(key) is str and key.isdecimal():
                    return f"[{key}]"
                return _attribute(key, table) if table else f"[{_key_text(key)}]"
        return ".keys()"
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            for index, value in enumerate(sequence.__iter__(parent)):
                if value is child:
                    fields = getattr(kind, "_fields", ())
                    return f".{fields[index]}" if index < len(fields) else f"[{index}]"
    return _member_step(parent, child)


def _local_step(parent: object, child: Any) -> str:
    frame = ".gi_frame" * (type(parent) is GeneratorType)
    if type(child) is FrameType:
        return frame
    value = child.cell_contents if type(child) is CellType else child
    name = next((key for key, one in _variables_of(parent).items() if one is value), None)
    return f"{frame}.f_locals[{name!r}]" if name else f".<in a {type(parent).__name__}>"


def _member_step(parent: Any, child: object) -> str:
    kind = type(parent)
    for base in type.mro(kind) if not issubclass(kind, type) else ():
        for name, member in vars(base).items():
            with suppress(AttributeError):
                if type(member) is MemberDescriptorType and member.__get__(parent) is child:
                    return f".{name}"
    if kind is TracebackType and child is parent.tb_next:
        return ".tb_next"
    if issubclass(kind, BaseException):
        return ".__traceback__" if type(child) is TracebackType else f".<in a {kind.__name__}>"
    if kind is FunctionType:
        return ".__defaults__" if child is parent.__defaults__ else ".__kwdefaults__"
    if kind in (MethodType, partial) or kind.__name__ == "ndarray":
        return ""
    if kind.__name__ == "_lru_cache_wrapper":
        return ".<its cache>"
    return f".<in a {kind.__name__}>"


def _key_text(key: object) -> str:
    if type(key) in _LEAVES or (type(key) is tuple and all(type(k) in _LEAVES for k in key)):
        text = repr(key)
        return text if len(text) <= _LONGEST_KEY else f"<{text[:_LONGEST_KEY]}...>"
    return f"<{type(key).__name__}>"
