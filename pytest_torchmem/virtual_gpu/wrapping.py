"""Wraps functions of modules that take seconds to import, once the program imports them."""

from collections.abc import Callable
from functools import reduce, wraps
from types import ModuleType

from pytest_torchmem.torch_compat.modes import never_compile
from pytest_torchmem.virtual_gpu.import_hooks import after_import


def wrap_after_import(name: str, path: str, wrapper: Callable[..., object]) -> None:
    """Sends the calls of a function or method, such as ``"Class.method"``, to ``wrapper``.

    That gets the original, and then the arguments. If the module lacks the name, nothing changes.
    """

    def wrap(module: ModuleType) -> None:
        *owners, attribute = path.split(".")
        try:
            owner = reduce(getattr, owners, module)
            original = getattr(owner, attribute)
        except AttributeError:
            return

        @wraps(original)
        @never_compile
        def wrapped(*args: object, **kwargs: object) -> object:
            return wrapper(original, *args, **kwargs)

        setattr(owner, attribute, wrapped)

    after_import(name, wrap)
