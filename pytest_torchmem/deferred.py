"""``with`` blocks that hand out their result at the start, and fill it in at the end."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from pytest_torchmem.errors import MeasurementError

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")
_Result = TypeVar("_Result", bound="Deferred")


@dataclass(frozen=True, repr=False)
class Deferred:
    """A dataclass whose fields raise a clear error until `complete` has filled them in."""

    if not TYPE_CHECKING:  # Type checkers would otherwise accept any attribute.

        def __getattribute__(self, name: str) -> object:
            if name in type(self).__dataclass_fields__ and not is_complete(self):
                raise MeasurementError(
                    f"{name!r} is not known until the measured block has ended: "
                    "read it after the `with` statement."
                )
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{'' if is_complete(self) else ', unfinished'}>"


def pending(kind: type[_Result]) -> _Result:
    return object.__new__(kind)


def complete(handed_out: _Result, result: _Result) -> None:
    vars(handed_out).update(vars(result))


def is_complete(result: Deferred) -> bool:
    return bool(vars(result))


class _SingleUse(Generic[_Value]):
    """Wraps a context manager, and refuses to enter it twice."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._opened = manager, False

    def __enter__(self) -> _Value:
        __tracebackhide__ = True
        if self._opened:
            raise MeasurementError(
                "this block has been opened before. Make a new one for each `with` statement."
            )
        self._opened = True
        value: _Value = self._manager.__enter__()
        return value

    def __exit__(self, *error: object) -> Any:
        __tracebackhide__ = True
        return self._manager.__exit__(*error)

    def __call__(self, function: Callable[..., object]) -> Any:
        return self._manager(function)


def single_use(
    generator: Callable[_Arguments, Iterator[_Value]],
) -> Callable[_Arguments, AbstractContextManager[_Value]]:
    """Like ``contextmanager``, but a second use gets a clear error, not an AttributeError."""
    manager = contextmanager(generator)
    return lambda *args, **kwargs: _SingleUse(manager(*args, **kwargs))
