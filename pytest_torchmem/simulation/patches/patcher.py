"""Replacing attributes for the length of a block."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from threading import get_ident
from typing import Any

_ABSENT = object()


class Patcher(ExitStack):
    """Its patches act only on the thread that made it, and are undone when it closes."""

    def __init__(self) -> None:
        super().__init__()
        self._thread: int | None = get_ident()
        self.callback(setattr, self, "_thread", None)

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

        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, patched)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def append(self, values: list[Any], value: object) -> None:
        values.append(value)
        self.callback(values.remove, value)
