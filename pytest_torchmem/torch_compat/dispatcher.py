"""Operators as torch's dispatcher knows them: their names, schemas and kernels."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch._ops import HigherOrderOperator, OpOverloadPacket
from torch._ops import OpOverload as _OpOverload

OpOverload: TypeAlias = _OpOverload[..., Any]

_C: Any = torch._C
_KEYS = _C.DispatchKey
_COMPOSITE_KEYS = (
    _KEYS.CompositeExplicitAutogradNonFunctional,
    _KEYS.CompositeExplicitAutograd,
    _KEYS.CompositeImplicitAutograd,
)

LIFT_FRESH, READ_SCALAR = "aten::lift_fresh", "aten::_local_scalar_dense"
"""What ``torch.tensor(...)`` and ``item()`` dispatch."""
PADDING_CHECK = "aten::_nested_tensor_from_mask_left_aligned"
"""``nn.TransformerEncoder`` calls this to learn whether it may skip padded positions."""


def name_of(operator: OpOverload | HigherOrderOperator) -> str:
    """``namespace::name``, for what a dispatch mode is given."""
    if isinstance(operator, HigherOrderOperator):
        return f"higher_order::{operator.__name__}"
    return operator._schema.name


def name_if_operator(target: object) -> str | None:
    """``namespace::name``, if ``target`` is an operator in any of the forms that users call."""
    if isinstance(target, torch._library.custom_ops.CustomOpDef):
        target = target._opoverload
    if isinstance(target, _OpOverload):
        target = target.overloadpacket
    return str(target._qualified_op_name) if isinstance(target, OpOverloadPacket) else None


def overload_of(target: object) -> str | None:
    return str(target._overloadname) if isinstance(target, _OpOverload) else None


def find_operator(name: str) -> Any:
    """What ``torch.ops`` has for ``namespace::name``, or ``None``."""
    namespace, _, operator = name.partition("::")
    return getattr(getattr(torch.ops, namespace), operator, None)


@cache
def argument_names(operator: OpOverload) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def named_arguments(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return dict(zip(argument_names(operator), args, strict=False)) | dict(kwargs)


@cache
def _defaults(operator: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def all_arguments(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> SimpleNamespace:
    """By their names in the schema, defaults included."""
    found = SimpleNamespace()
    vars(found).update(_defaults(operator) | named_arguments(operator, args, kwargs))
    return found


def bind_to_schema(
    name: str, overload: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as the schema declares them, defaults included, however they were passed."""
    packet = find_operator(name)
    if overload is None and len(packet.overloads()) > 1:
        return tuple(args), dict(kwargs)
    operator = getattr(packet, overload or packet.overloads()[0])
    declared = operator._schema.arguments
    values = {argument.name: argument.default_value for argument in declared}
    values |= named_arguments(operator, args, kwargs)
    return (
        tuple(values[argument.name] for argument in declared if not argument.kwarg_only),
        {argument.name: values[argument.name] for argument in declared if argument.kwarg_only},
    )


@cache
def _written_names(operator: OpOverload) -> set[str]:
    declared = operator._schema.arguments
    return {one.name for one in declared if one.alias_info is not None and one.alias_info.is_write}


def written_by(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that the operator changes in place, by its schema."""
    if not (names := _written_names(operator)):
        return []
    return [value for key, value in named_arguments(operator, args, kwargs).items() if key in names]


@cache
def only_changes_views(operator: object) -> bool:
    return not isinstance(operator, _OpOverload) or bool(
        operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or name_of(operator) == "aten::_unsafe_view"
    )


@cache
def reads_its_inputs(name: str) -> bool:
    """Not if it makes a view, or needs only a shape, or is a range that is no operator."""
    if name.endswith("_like") or name.startswith("aten::new_") or "::" not in name:
        return False
    schemas = _C._jit_get_schemas_for_operator(name)
    aliases = (result.alias_info for schema in schemas for result in schema.returns)
    return bool(schemas) and all(alias is None or alias.is_write for alias in aliases)


@cache
def _composite_key(operator: object) -> object:
    """The dispatch key of the kernel that runs on the CPU, if it only calls other operators."""
    if not isinstance(operator, _OpOverload):
        return None
    has = partial(_C._dispatch_has_kernel_for_dispatch_key, operator._name)
    if not _C._dispatch_has_kernel(operator._name) or has(_KEYS.CPU):
        return None
    return next(filter(has, _COMPOSITE_KEYS), None)


def can_decompose(operator: object) -> bool:
    return _composite_key(operator) is not None


def is_composite(operator: object) -> bool:
    """Whether it has no gradient of its own, so that autograd sees only the operators inside."""
    return _composite_key(operator) is _KEYS.CompositeImplicitAutograd


def decompose(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs the C++ code that a real run would. torch's Python decompositions differ from it."""
    key: Any = _composite_key(operator)
    return operator._op_dk(key, *args, **kwargs)


def registered_for(key: str) -> list[str]:
    """The operators with a kernel for this dispatch key, named like ``aten::add.Tensor``."""
    return list(_C._dispatch_get_registrations_for_dispatch_key(key))


def aten_operators_with(key: str) -> set[OpOverload]:
    parts = (name.partition(".") for name in registered_for(key) if name.startswith("aten::"))
    return {getattr(find_operator(name), overload or "default") for name, _, overload in parts}


@contextmanager
def overriding_kernels(key: str, kernels: Mapping[OpOverload, Any]) -> Iterator[None]:
    """In the block, these Python functions are the kernels of aten operators for a dispatch key."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is being overridden.
            for operator, kernel in kernels.items():
                library.impl(operator._name, kernel, key)
        yield
    finally:
        library._destroy()
