"""Replaces functions for the length of a block."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce, wraps
from threading import get_ident
from typing import Any, NoReturn
from unittest.mock import patch

from pytest_torchmem.errors import MeasurementError


class Patcher(ExitStack):
    """Its patches act only on the thread that made it, and are undone when it closes."""

    def __init__(self) -> None:
        super().__init__()
        self._thread: int | None = get_ident()
        self.callback(setattr, self, "_thread", None)
        self._waiting: list[tuple[str, list[str], Callable[..., Any]]] = []
        self._modules_seen = 0

    def replace(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self.wrap(owner, name, lambda original, /, *args, **kwargs: replacement(*args, **kwargs))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` gets the original function first."""
        original = getattr(owner, name)

        # Other threads are not simulated, and a module imported meanwhile may keep this for good.
        @wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self._thread == get_ident():
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.enter_context(patch.object(owner, name, patched))

    def wrap_once_imported(self, module: str, path: str, wrapper: Callable[..., Any]) -> None:
        """`wrap`, for a function or a ``Class.method`` of a library that may not be in use."""
        self._waiting.append((module, path.split("."), wrapper))
        self._modules_seen = 0
        self.patch_new_imports()

    def patch_new_imports(self) -> None:
        """Called for every operator, as a library may be imported inside the block."""
        if len(sys.modules) == self._modules_seen:
            return
        self._modules_seen, waiting, self._waiting = len(sys.modules), self._waiting, []
        for module, path, wrapper in waiting:
            if hasattr(owner := sys.modules.get(module), path[0]):
                self.wrap(reduce(getattr, path[:-1], owner), path[-1], wrapper)
            else:
                self._waiting.append((module, path, wrapper))
                if owner is not None:  # It may be halfway through its import.
                    self._modules_seen = 0

    def refuse(self, owner: object, name: str, message: str) -> None:
        def raise_error(*args: object, **kwargs: object) -> NoReturn:
            raise MeasurementError(message)

        self.wrap(owner, name, raise_error)
