"""Finds attention that is spelled out: a product, a softmax of it, and a product with that."""

import re
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from pytest_torchmem.analysis.advice.lifetimes import OperatorRun, StepLifetimes, TensorSpan
from pytest_torchmem.events import Role

_FIRST_OPERAND = {"aten::bmm": 0, "aten::mm": 0, "aten::baddbmm": 1}
COPIES = ("aten::reshape", "aten::contiguous", "aten::clone", "aten::_to_copy")
_ITEM_SIZES = (1, 2, 4, 8)
# What a fused kernel can do to the scores between its two products.
_is_fusable = re.compile(
    r"aten::(.*softmax|.*dropout|mul|div|add|sub|masked_fill|where|to|_to_copy|type_as|clone"
    r"|contiguous|reshape|empty_like|maximum|max|matmul|einsum|b?mm|baddbmm|.*attention.*)_?"
    r"|aten::(eq|isneginf|ones|ones_like|zeros|zeros_like|full|tri[lu]|bitwise_not|logical_not)"
).fullmatch


class MatrixProduct(NamedTuple):
    """``batch`` matrices of ``rows`` by ``inner`` times as many of ``inner`` by ``columns``."""

    run: OperatorRun
    start: int
    batch: int
    rows: int
    inner: int
    columns: int


class AttentionCall(NamedTuple):
    """Its ``scores`` are all the tensors of that shape, such as the softmax and dropout's mask."""

    first: MatrixProduct
    second: MatrixProduct
    operators: list[OperatorRun]
    scores: list[TensorSpan]
    output: TensorSpan

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.first.batch, self.first.rows, self.first.columns

    @property
    def item_size(self) -> int:
        return self.output.size // (self.second.batch * self.second.rows * self.second.columns)

    @property
    def is_math_kernel(self) -> bool:
        return any(run.runs_math_attention for run in self.operators)


def attention_calls(step: StepLifetimes) -> Iterator[AttentionCall]:
    """Those that checkpointing recomputes are among them."""
    first, saw_softmax = None, False
    for run in step.operators:
        for event, start in run.inner:
            if event.name in ("aten::softmax", "aten::_softmax", "aten::_safe_softmax"):
                saw_softmax = True
            elif event.name in _FIRST_OPERAND and event.arguments and not event.arguments.sparse:
                left, right = event.arguments.positional[_FIRST_OPERAND[event.name] :][:2]
                if len(left) < 2 or len(right) < 2:  # Nested tensors have no shape.
                    continue
                product = MatrixProduct(run, start, prod(left[:-2]), left[-2], left[-1], right[-1])
                if first and saw_softmax and (found := _between(step, first, product)):
                    yield found
                first, saw_softmax = product, False


def _between(
    step: StepLifetimes, first: MatrixProduct, second: MatrixProduct
) -> AttentionCall | None:
    if (first.batch, first.rows, first.columns) != (second.batch, second.rows, second.inner):
        return None
    # Linear layers around a softmax are no attention.
    has_weights = any(one.role is Role.WEIGHTS for one in (*first.run.inputs, *second.run.inputs))
    outputs = [one for one in second.run.outputs if one.birth > second.start]
    if (has_weights and first.batch == 1) or not outputs:
        return None
    sizes = [first.batch * first.rows * first.columns * size for size in _ITEM_SIZES]
    scores: list[TensorSpan] = []
    for tensor in step.born_in(first.start, second.start):
        # A copy of the values may happen to have one of those sizes.
        copied = tensor.maker.inputs if tensor.maker and tensor.maker.name in COPIES else []
        if tensor.size in sizes and all(one in scores for one in copied):
            scores.append(tensor)
    if not scores or not all(one.maker and _is_fusable(one.maker.name) for one in scores):
        return None
    later = [run for one in scores for run in one.readers if run.start > second.run.end]
    # MultiheadAttention averages the weights, for a caller who may not want them.
    if any(run.name != "aten::mean" or any(one.readers for one in run.outputs) for run in later):
        return None
    operators = step.operators_in(first.run.start, second.run.start)
    return AttentionCall(first, second, operators, scores, outputs[-1])
