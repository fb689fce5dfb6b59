"""Watches for operators whose results can look like a polynomial at small sizes, and are none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from pytest_torchmem.analysis.memory.live_set import Allocation
from pytest_torchmem.events import Allocate, BackwardNode, End, Event, Operator

_SIZED_BY_VALUES = (
    *("aten::nonzero", "aten::masked_select", "aten::bincount"),
    *("aten::unique", "aten::_unique"),
)
_EFFICIENT_ATTENTION = "aten::_scaled_dot_product_efficient_attention"
_ONEDNN_RNN = "aten::mkldnn_rnn_layer"
QUERIES_PER_BLOCK = 32


class Padding(NamedTuple):
    """A kernel has rounded an allocation up to blocks, which may be larger than every size."""

    rows: int
    """What it has rounded. If that is the same at every size, the rounding does no harm."""
    unpadded: int | None
    """The allocation's size without it, if that is known."""


@dataclass(slots=True)
class _PaddingCall:
    event: Operator
    results: list[Allocation] = field(default_factory=list)


class OperatorWatch:
    """A listener of an analysis."""

    def __init__(self, allocation_of: Callable[[Allocate], Allocation]) -> None:
        self._allocation_of = allocation_of
        self._stack: list[_PaddingCall | None] = []
        self._call: _PaddingCall | None = None
        self.begin_step()

    def begin_step(self) -> None:
        self.paddings: dict[Allocation, Padding] = {}
        self.sized_by_values: str | None = None
        """An operator that has run, and whose result's size depends on its input's values."""

    def __call__(self, event: Event) -> None:
        if type(event) is Operator:
            if event.name.startswith(_SIZED_BY_VALUES) and event.name != "aten::nonzero_static":
                self.sized_by_values = self.sized_by_values or event.name
            pads = event.name in (_EFFICIENT_ATTENTION, _ONEDNN_RNN)
            self._stack.append(_PaddingCall(event) if pads else None)
            self._call = self._stack[-1] or self._call
        elif type(event) is BackwardNode:
            self._stack.append(None)
        elif type(event) is Allocate and self._call:
            self._call.results.append(self._allocation_of(event))
        elif type(event) is End and (call := self._stack.pop()):
            self._call = None
            if call.results and call.event.arguments:
                self._find_padding(
                    call.event.name, call.event.arguments.positional[0], call.results
                )

    def _find_padding(self, name: str, shape: tuple[int, ...], results: list[Allocation]) -> None:
        if name == _ONEDNN_RNN:
            # What it saves for backward is made of whole pages. Without that, this is its output.
            self.paddings[max(results, key=lambda one: one.size)] = Padding(prod(shape), None)
            return
        # The log of each query's sum of exponentials, in float32.
        *heads, queries, _ = shape
        padded = 4 * prod(heads) * (queries + -queries % QUERIES_PER_BLOCK)
        # The output may be as large at one size, but a padding counts only if every size has it.
        for result in results:
            if result.size == padded:
                self.paddings[result] = Padding(queries, 4 * prod(heads) * queries)
