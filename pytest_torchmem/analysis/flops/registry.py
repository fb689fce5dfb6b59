"""Gathers the FLOP rules from the files beside this one and from the user."""

import operator
import re
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from pytest_torchmem.analysis.flops import attention, convolutions, matmul, recurrent
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import Arguments

_FAMILIES = (matmul, convolutions, attention, recurrent)
FAMILY = {name: family for family in _FAMILIES for name in family.RULES}
"""For each operator that has a rule of ours, the module that the rule is in."""
BUILT_IN: dict[str, matmul.Rule] = {name: family.RULES[name] for name, family in FAMILY.items()}

PRIMAL = "aten::_fw_primal"
"""Forward-mode AD calls this inside an operator, once that has its result and needs a tangent."""


class UserRule(NamedTuple):
    """A rule from ``register_flops``."""

    target: str
    count: Callable[..., Any]
    has_node: bool = False
    """It is for an ``autograd.Function``, whose node is made before its forward runs."""

    def apply(self, arguments: Arguments) -> tuple[int, int | None]:
        """Forward FLOPs, and backward ones if the rule gives them."""
        try:
            result = self.count(*arguments.positional, **arguments.keywords)
        except Exception as error:
            raise MeasurementError(f"the FLOP rule for {self.target} raised {error!r}") from error
        try:
            if isinstance(result, tuple | list):
                forward, backward = map(_whole, result)
                return forward, backward
            return _whole(result), None
        except (TypeError, ValueError):
            raise MeasurementError(
                f"the FLOP rule for {self.target} returned {result!r}. It must return a whole "
                "number, 0 or more, or a pair of them: (forward, backward)."
            ) from None


def _whole(value: Any) -> int:
    is_whole_float = isinstance(value, float) and value.is_integer()
    number = int(value) if is_whole_float else operator.index(value)
    if number < 0:
        raise ValueError(value)
    return number


USER_RULES: dict[Hashable, UserRule] = {}
"""By operator name or code object."""

# Matched against the words of a name, so that kernels which torch adds later are caught too.
_HEAVY_WORD = re.compile(
    r"(?:^|_)(?:"
    r"\w{0,7}mm|matmul|q?linear|bilinear|trilinear|q?conv(?:olution|\dd)?|attention|transformer"
    r"|rnn|lstm|gru|fft|i?stft|[cp]dist|svd|svdvals|eig\w*|qr|geqrf|or[mg]qr|householder|cholesky"
    r"|solve|inv|pinv|inverse|lu|ldl|det|slogdet|lstsq|matrix_exp"
    r")(?:_|$)"
)
_LIGHT_WORD = re.compile(
    r"upsample|reorder|pack|flatten|choice|shift|freq|fill|quantize_weight|^_thnn_|^_use_"
)
_NAMESPACES_WITHOUT_FLOPS = {
    *(
        "_c10d_functional",
        "_c10d_functional_autograd",
        "c10d",
        "c10d_functional",
        "_dtensor",
        "fsdp",
    ),
    *("inductor", "inductor_prims", "prims", "rngprims", "profiler", "torch"),
}
_TORCH_NAMESPACES = ("aten", "mkl", "mkldnn", "onednn", "prim", "quantized", "_quantized", "sparse")


@cache
def is_heavy(name: str) -> bool:
    """Whether this operator may do work of the kind that we count. A custom one always may."""
    namespace, is_operator, own = name.partition("::")
    if namespace in _TORCH_NAMESPACES:
        return bool(_HEAVY_WORD.search(own)) and not _LIGHT_WORD.search(own)
    is_custom = bool(is_operator) and namespace.isidentifier()
    return is_custom and namespace not in _NAMESPACES_WITHOUT_FLOPS


def needs_shapes(name: str) -> bool:
    return name in BUILT_IN or name in USER_RULES or name == PRIMAL
