"""The allocator's own account of a step, taken without the plugin."""

import gc

import torch
from torch.autograd.profiler import profile, record_function


def allocator_peak(build):
    return allocator_account(build)[0]


def allocator_account(build):
    """The most bytes alive while the step runs, and those of its own that it leaves alive.

    ``build()`` returns ``(step, tracked)``. The profile starts before that, so it knows every size.
    """
    gc.disable()
    try:
        with profile(use_kineto=True, profile_memory=True) as profiler:
            torch.manual_seed(0)
            step, _tracked = build()
            with record_function("the step"):
                step()
    finally:
        gc.enable()
    live, peak, older = {}, None, set()
    waiting = profiler.kineto_results.experimental_event_tree()[::-1]
    while waiting:
        event = waiting.pop()
        waiting += event.children[::-1]
        if event.name == "the step":
            peak, older = 0, set(live)
        elif event.name == "[memory]":
            live.pop(event.extra_fields.ptr, None)
            older.discard(event.extra_fields.ptr)
            if event.extra_fields.alloc_size > 0:
                live[event.extra_fields.ptr] = event.extra_fields.alloc_size
        if peak is not None:
            peak = max(peak, sum(live.values()))
    return peak, sum(size for address, size in live.items() if address not in older)


def older_cuda_tensors(generation=2):
    """The bytes that earlier tests have left. The allocator's rounding of them is workspace."""
    gc.collect(generation)
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
