"""Tells a kernel's private workspace from the tensors that the program asked for.

Workspace depends on the thread count and the instruction set; the rest does not. An allocation is
workspace if it is freed before the innermost built-in operator that allocated it returns.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from pytest_torchmem import events
from pytest_torchmem.events import Allocate, BackwardNode, End, Enter, Free, Leave, Operator

_KERNEL_NAMESPACES = ("aten::", "c10d::", "mkl::", "mkldnn::", "onednn::", "quantized::")
# These only hand out memory; whoever called them is the one using it.
_FACTORY = re.compile(r"aten::(empty.*|zeros.*|new_.*|resize_|full|ones)")
# These choose their implementation by the thread count and the instruction set. One is a single
# call of oneDNN, which may copy a whole operand, and another loops over groups or matrices.
_ONE_KERNEL = {
    *("aten::convolution", "aten::_convolution", "aten::convolution_backward"),
    *("aten::bmm", "aten::baddbmm", "aten::baddbmm_"),
}


@cache
def is_factory(name: str) -> bool:
    return _FACTORY.fullmatch(name) is not None


@dataclass(slots=True)
class _KernelCall:
    includes_inner: bool = False
    running: bool = True


def find_workspace(chunk: Sequence[events.Event]) -> set[int]:
    """The positions in this chunk of the allocations that are workspace."""
    workspace = set()
    # For each open operator: the kernel that it allocates for, and whether that is itself.
    stack: list[tuple[_KernelCall | None, bool]] = [(None, False)]
    made_by: dict[tuple[str, int], tuple[_KernelCall, int]] = {}
    compiler = None
    for position, event in enumerate(chunk):
        if type(event) is Operator:
            outer = stack[-1][0]
            if is_factory(event.name) or (outer and outer.includes_inner):
                stack.append((outer, False))
            else:
                is_kernel = event.name.startswith(_KERNEL_NAMESPACES)
                stack.append((_KernelCall(event.name in _ONE_KERNEL) if is_kernel else None, True))
        elif type(event) is End:
            kernel, is_own = stack.pop()
            if kernel and is_own:
                kernel.running = False
        elif type(event) is Allocate:
            if kernel := compiler or stack[-1][0]:
                made_by[event.device, event.address] = kernel, position
        elif type(event) is Free:
            kernel, allocation = made_by.pop((event.device, event.address), (None, 0))
            if kernel and kernel.running:
                workspace.add(allocation)
        elif type(event) is BackwardNode:
            stack.append((None, False))
        # What torch.compile needs only while compiling counts as workspace too.
        elif type(event) is Enter and event.scope is events.Scope.COMPILER:
            compiler = _KernelCall()
        elif type(event) is Leave and event.scope is events.Scope.COMPILER and compiler:
            compiler.running, compiler = False, None
    return workspace
