"""``register_flops``: the user's own FLOP rules."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from pytest_torchmem.analysis.flops.registry import USER_RULES, UserRule
from pytest_torchmem.torch_compat.dispatcher import find_operator, name_if_operator

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def register_flops(target: object) -> Callable[[_Rule], _Rule]:
    """Decorate the FLOP rule for an operator, a function or an ``autograd.Function``.

    The rule gets the target's arguments, with a ``torch.Size`` for each tensor. It returns the
    forward FLOPs, or ``(forward, backward)``. What it returns replaces whatever runs inside.
    """
    key, name = _identify(target)

    def register(rule: _Rule) -> _Rule:
        USER_RULES[key] = UserRule(name, rule, _function_class(target) is not None)
        return rule

    return register


@contextmanager
def temporary_rule_for(target: object) -> Iterator[None]:
    """Restores the target's rule at the end, so that the order of tests cannot matter."""
    key, _ = _identify(target)
    before = USER_RULES.get(key)
    try:
        yield
    finally:
        USER_RULES.pop(key, None)
        if before is not None:
            USER_RULES[key] = before


def _function_class(target: Any) -> Any:
    """The ``autograd.Function`` that the target is, or whose ``apply`` it is."""
    if inspect.isroutine(target) and target.__name__ == "apply":
        target = getattr(target, "__self__", None)
    is_function = inspect.isclass(target) and issubclass(target, torch.autograd.Function)
    return target if is_function else None


def _identify(target: Any) -> tuple[Hashable, str]:
    # By its forward, since a tracer cannot see apply where torch implements that in C++.
    if function_class := _function_class(target):
        return inspect.unwrap(function_class.forward).__code__, function_class.__name__
    if name := name_if_operator(target):
        return name, name
    if isinstance(target, str):
        if "::" not in target or find_operator(target) is None:
            raise ValueError(f"there is no operator {target!r}; names look like 'mylib::my_op'.")
        return target, target
    # Functions behind one decorator share its code, so look under it.
    function = inspect.unwrap(target) if inspect.isroutine(target) else None
    if function is not None and hasattr(function, "__code__"):
        return function.__code__, function.__name__
    if function is not None and str(function.__module__).startswith("torch"):
        name = f"aten::{function.__name__}"
        if find_operator(name) is not None:
            return name, name
    raise TypeError(
        f"cannot register a FLOP rule for {target!r}. Pass an operator, an autograd.Function or a "
        "Python function: for a module its forward, for a C extension a function that calls it."
    )
