"""What an operator reads and writes, and one call of it."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import schema_of

NamedArguments: TypeAlias = dict[str, Any]

_OVERWRITES_SELF = re.compile(
    r"(_foreach_)?(copy|fill|zero)_|(uniform|normal|bernoulli|random|exponential|cauchy"
    r"|log_normal|geometric)_"
)
# Results that are passed in, although the schema does not call them `out`.
_FILLED_IN = {
    "_cummax_helper": ("values", "indices"),
    "_cummin_helper": ("values", "indices"),
    "rrelu_with_noise": ("noise",),
    "rrelu_with_noise_": ("noise",),
}
# cuDNN's private buffers, which no equivalent needs.
_OPAQUE = frozenset(("reserveSpace", "dropout_state", "weight_buf"))
_RUNNING_STATISTICS = ("running_mean", "running_var")


class CudaOperator:
    """One overload's schema, with what the schema leaves unsaid."""

    def __init__(self, full_name: str) -> None:
        self.schema = schema = schema_of(full_name)
        self.name = name = full_name.removeprefix("aten::").partition(".")[0]
        self.namespace = full_name.partition("::")[0]
        self.is_random = torch.Tag.nondeterministic_seeded in schema.operator.tags
        self.is_random |= "generator" in schema.names
        self.is_shaped_by_values = torch.Tag.dynamic_output_shape in schema.operator.tags
        unread = {*schema.outs, *_FILLED_IN.get(name, ())}
        unread |= {"self"} if _OVERWRITES_SELF.fullmatch(name) else set()
        self._read = tuple(one for one in schema.tensors if one not in unread)
        self._opaque = dict.fromkeys(_OPAQUE.intersection(schema.names))
        self._updates_statistics = "running_mean" in schema.names and "backward" not in name

    def call(self, arguments: NamedArguments) -> "CudaCall":
        read, written = self._read, self.schema.written
        if self._opaque:
            arguments = arguments | self._opaque
        if self._updates_statistics and arguments.get("training", True):
            written = (*written, *(one for one in _RUNNING_STATISTICS if one not in written))
        # Attention is often written as baddbmm(empty(...), query, key, beta=0).
        if arguments.get("beta") == 0 and self.name.startswith(("add", "badd")):
            read = tuple(one for one in read if one != "self")
        return CudaCall(
            self,
            arguments,
            tensors_in([arguments.get(name) for name in read]),
            tensors_in([arguments.get(name) for name in written]) if written else [],
        )


class CudaCall(NamedTuple):
    """An operator with its arguments. A tensor that is updated in place is in both lists."""

    operator: CudaOperator
    arguments: NamedArguments
    read: list[Tensor]
    written: list[Tensor]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_in(value)
    return found


def select_places(arguments: NamedArguments, places: list[int]) -> NamedArguments:
    """The arguments of a ``foreach`` operator, for only some of its tensors."""
    return {
        name: [value[place] for place in places] if type(value) is list and value else value
        for name, value in arguments.items()
    }


def with_number_tensors(operator: CudaOperator, arguments: NamedArguments) -> NamedArguments:
    """torch hands Python the 3 of ``x % 3`` as a number, but takes back only a tensor.

    Runs CPU operators. The tensor gets the result's dtype, so it promotes as the number would.
    """
    operands = [name for name in operator.schema.tensors if name not in ("condition", "mask")]
    other = tensors_in(arguments.get(name) for name in operands)
    changed = dict(arguments)
    for name in operator.schema.tensors:
        if isinstance(number := arguments.get(name), int | float | complex):
            dtype = torch.float64 if type(number) is float else None
            exact = torch.tensor(number, dtype=dtype, device="cpu")
            changed[name] = exact.to(torch.result_type(other[0], number)) if other else exact
    return changed
