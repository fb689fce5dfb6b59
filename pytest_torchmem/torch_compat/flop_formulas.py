"""The formulas that libraries register with torch's own ``register_flop_formula``."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from pytest_torchmem.torch_compat.dispatcher import name_if_operator

_MODULE = "torch.utils.flop_counter"
_Formulas: TypeAlias = Mapping[str, Callable[..., Any]]


def registered_formulas() -> _Formulas:
    """By operator name. Those that come with torch are left out: we have rules of our own."""
    registry = getattr(sys.modules.get(_MODULE), "flop_registry", None)
    return _formulas(len(registry), next(reversed(registry.values()))) if registry else {}


@lru_cache(maxsize=1)
def _formulas(count: int, newest: object) -> _Formulas:
    """The arguments only tell the cache that the registry has changed."""
    return {
        name: formula
        for target, formula in sys.modules[_MODULE].flop_registry.items()
        if (name := name_if_operator(target)) and getattr(formula, "__module__", "") != _MODULE
    }


def apply_formula(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: object
) -> int | None:
    """``None`` if it fails. It is not the user's to mend, and may want more than we know."""
    try:
        return max(0, int(registered_formulas()[name](*args, **kwargs, out_val=result)))
    except Exception:
        return None
