"""Random programs of allocations, views, frees and backward passes, against the allocator."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchmem import measure
from tests.support.allocator import allocator_account, older_cuda_tensors

SLOTS = 4
ACTIONS = {
    "allocate": lambda a, b, n: torch.ones(n, device=b.device),
    "leaf": lambda a, b, n: torch.ones(n, device=b.device, requires_grad=True),
    "free": lambda a, b, n: b,
    "slice": lambda a, b, n: a[: n // 2 + 1],
    "strided view": lambda a, b, n: a[::2],
    "expand": lambda a, b, n: a[:1].expand(n),
    "contiguous": lambda a, b, n: a.contiguous(),
    "detach": lambda a, b, n: a.detach(),
    "save the result": lambda a, b, n: a.tanh(),
    "save both": lambda a, b, n: a[: len(b)] * b[: len(a)],
    "in place": lambda a, b, n: (a + 1).relu_(),
    "cat": lambda a, b, n: torch.cat([a[:n], b[:n]]),
    "product": lambda a, b, n: (a[:32, None] @ b[None, :32]).flatten(),
    "cast": lambda a, b, n: a.bfloat16().float(),
    "grow": lambda a, b, n: torch.empty(1, device=b.device).resize_(n).zero_(),
    "backward": lambda a, b, n: backward(a, retain_graph=True),
    "last backward": lambda a, b, n: backward(a.detach().requires_grad_().exp() * n).detach(),
    "drop the gradient": lambda a, b, n: (a.is_leaf and setattr(a, "grad", None)) or a,
}
SLOT = st.integers(0, SLOTS - 1)
# Sizes in each of the three pools of CUDA's allocator, and on both sides of its rounding.
SIZE = st.sampled_from([1, 127, 128, 129, 5000, 2**18, 2**18 + 1, 3 * 2**20])
PROGRAMS = st.lists(st.tuples(st.sampled_from(list(ACTIONS)), SLOT, SLOT, SLOT, SIZE), max_size=25)


def backward(tensor, **options):
    if tensor.requires_grad:
        tensor.sum().backward(**options)
    return tensor


def prepare(program, device):
    """The first tensors are older than the step, which may free them."""
    slots = [torch.ones(300 * (n + 1), device=device, requires_grad=n < 2) for n in range(SLOTS)]

    def step():
        for action, target, first, second, size in program:
            slots[target] = ACTIONS[action](slots[first], slots[second], size)

    return step, slots


@settings(max_examples=100)
@given(PROGRAMS, st.booleans())
def test_on_the_cpu(program, flops):
    program = [(*action, min(size, 2**18)) for *action, size in program]
    peak, made_and_alive = allocator_account(lambda: prepare(program, "cpu"))
    step, slots = prepare(program, "cpu")
    with measure(slots, flops=flops) as result:
        step()
    assert (result.peak + result.workspace, result.retained) == (peak, made_and_alive)


@pytest.mark.cuda
@settings(max_examples=60)
@given(PROGRAMS, st.booleans())
def test_on_a_gpu(program, flops):
    before = older_cuda_tensors(generation=0)
    step, slots = prepare(program, "cuda")
    torch.cuda.reset_peak_memory_stats()
    with measure(slots, flops=flops) as result:
        step()
    assert result.peak + result.workspace == torch.cuda.max_memory_allocated() - before
