"""Replaces functions for the length of a block."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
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

    def refuse(self, owner: object, name: str, message: str) -> None:
        def raise_error(*args: object, **kwargs: object) -> NoReturn:
            raise MeasurementError(message)

        self.wrap(owner, name, raise_error)
