"""Calls of torch's operators on large tensors, scaled up from its OpInfo samples."""

import itertools
import math

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulation.fidelity.calls import Blank, Call

ELEMENTS = 2**23
"""So many that the allocator's rounding, of up to 1 MiB a block, stays within the tolerance."""
SAMPLES = 4
DTYPES = torch.float32, torch.bfloat16, torch.int64


def calls_of(info):
    """For each dtype, a few samples: scaled in two ways, and in fp32 in every layout."""
    supported = info.supported_dtypes("cuda")
    for dtype in [one for one in DTYPES if one in supported] or sorted(supported, key=str)[:1]:
        differentiable = dtype.is_floating_point and dtype in info.supported_backward_dtypes("cuda")
        small = _small_calls(info, dtype, info.supports_autograd and differentiable)
        count = SAMPLES if dtype is DTYPES[0] else SAMPLES // 2
        # The last samples have the most axes and options.
        chosen = small[:: -max(1, len(small) // count)][:count]
        scaled = {repr(call): call for one in chosen for call in _scaled(one)}
        for call in scaled.values():
            yield from call.in_layouts() if dtype is DTYPES[0] else [call]
        if info.inplace_variant and scaled:
            call = next(iter(scaled.values())).map(lambda blank: blank.but(requires_grad=False))
            yield call._replace(function=info.inplace_variant)


def _small_calls(info, dtype, requires_grad):
    def describe(value):
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            return Blank(*value.shape, dtype=value.dtype, requires_grad=value.requires_grad)
        return "cuda" if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    torch.manual_seed(0)
    calls = []
    # OpInfo.sample_inputs would seed every generator for each sample, which takes longer.
    for sample in itertools.islice(info.sample_inputs_func(info, "cpu", dtype, requires_grad), 200):
        call = Call(info.op, *tree_map(describe, ((sample.input, *sample.args), sample.kwargs)))
        sizes = [math.prod(blank.shape) for blank in call.blanks()]
        is_dense = not any(map(torch.is_tensor, tree_leaves(call[1:])))
        if is_dense and min(sizes, default=0) > 0 and max(sizes) > 1:
            calls.append(call)
    return calls


def _scaled(call):
    """Not every result is a valid call. The virtual GPU refuses those that are not."""
    largest = max((blank.shape for blank in call.blanks()), key=math.prod)
    growth = ELEMENTS / math.prod(largest)
    factor = math.ceil(growth ** (1 / sum(size > 1 for size in largest)))
    yield call.map(
        lambda blank: blank.but(shape=[size * factor if size > 1 else 1 for size in blank.shape])
    )

    # Only the batch grows, so that the sizes among the other arguments still fit.
    first = call.blanks()[0]
    if len(first.shape) > 1:
        batch = first.shape[0] * math.ceil(ELEMENTS / math.prod(first.shape))
        alike = lambda blank: blank.shape[:1] == first.shape[:1]  # noqa: E731
        yield call.map(
            lambda blank: blank.but(shape=[batch, *blank.shape[1:]]) if alike(blank) else blank
        )
