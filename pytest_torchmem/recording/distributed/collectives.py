"""What torch.distributed adds to a recording: bytes sent, and its backends' buffers and threads."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from math import prod
from types import FrameType

import torch

from pytest_torchmem import notes
from pytest_torchmem.events import Allocate, BytesSent, Emit, End, Event, Free, Operator
from pytest_torchmem.recording.distributed import gloo
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.frame_locals import call_arguments, read_locals
from pytest_torchmem.recording.tracing.tracer import Handler, OnReturn
from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.dispatcher import argument_names, find_operator
from pytest_torchmem.torch_compat.profiler import ProfilerEvent
from pytest_torchmem.torch_compat.traced_functions import TracedFunction

# Functional collectives and DDP end up in these operators too, so they alone are counted.
NAMESPACE = "c10d::"
_SENDS_NOTHING = ("barrier", "check_for_nan", "get_process_group", "recv", "wait", "wrap")
# The profiler leaves out lists of lists, so these are counted where Python calls them.
_TAKES_LISTS = ("c10d::reduce_scatter_", "c10d::scatter_")
_COALESCED = "c10d::coalesced"
_COPYING_OPERATORS = """
    as_strided cat copy_ div_ empty flatten_dense_tensors narrow reshape select slice view zeros
"""
_COPYING = {profiler.ALLOCATION_NAME, *(f"aten::{name}" for name in _COPYING_OPERATORS.split())}


class Collectives:
    """Counts the bytes that collectives send, and keeps gloo's threads out of the figures."""

    def __init__(self, emit: Emit, *, with_shapes: bool) -> None:
        self._emit = emit
        self._with_shapes = with_shapes
        self.gloo = gloo.GlooThreads()
        self._counted_from_python = 0
        self.seen = False
        """Whether the block has run a collective."""
        self.may_be_running = False
        """The block has started a collective with ``async_op=True``."""
        self.handlers: dict[TracedFunction, Handler] = {
            TracedFunction.OPERATOR_CALL: self.gloo.on_operator,
            TracedFunction.COLLECTIVE: self._on_collective,
            TracedFunction.ALL_GATHER_END: lambda frame: lambda value: self.gloo.wait_until_idle(),
            TracedFunction.LIST_COLLECTIVE: self._on_lists,
            TracedFunction.COALESCED_COLLECTIVE: self._on_coalesced,
            TracedFunction.DTENSOR_SHAPE_INFERENCE: _exclude_call,
        }

    # While the block runs

    def _on_collective(self, frame: FrameType) -> OnReturn:
        self.gloo.watch(call_arguments(frame))
        return self._after_collective

    def _after_collective(self, work: object) -> None:
        self.may_be_running |= hasattr(work, "wait")
        self.gloo.wait_until_idle()

    def _on_lists(self, frame: FrameType) -> None:
        arguments = read_locals(frame)
        if self._with_shapes and torch.distributed.get_rank(arguments["group"]) >= 0:
            output = arguments.get("output", arguments.get("tensor"))
            inputs = arguments.get("input_list") or arguments.get("scatter_list") or ()
            self._counted_from_python += 1
            device = str(getattr(output, "device", "cpu"))
            self._emit(BytesSent(device, sum(tensor.nbytes for tensor in inputs)))

    def _on_coalesced(self, frame: FrameType) -> OnReturn:
        """A flat copy is made, sent and freed inside C++, where we cannot wait for gloo."""
        self._emit(Operator(_COALESCED))
        return lambda value: self._emit(End())

    # When a chunk is read

    def start_of(self, name: str, inputs: list[object]) -> Iterator[Event]:
        self.seen = True
        yield Operator(name)
        if not sends(name):
            return
        if not gloo.CAN_BE_WATCHED:
            yield notes.GLOO_THREADS
        if not self._with_shapes:
            yield notes.COMMUNICATION_OFF
        elif name not in _TAKES_LISTS:
            yield _sent(name, inputs)
        elif self._counted_from_python:
            self._counted_from_python -= 1
        else:
            yield notes.UNCOUNTED_COLLECTIVE.format(operator=name)

    def without_gloo_threads(self, roots: list[ProfilerEvent]) -> list[ProfilerEvent]:
        """gloo's threads are those that do nothing but copy to and from their buffers."""
        working = {root.start_tid for root in roots if root.name not in _COPYING}
        if self.seen or any(map(_has_collective, roots)):
            return [root for root in roots if root.start_tid in working]
        return roots


def sends(operator: str) -> bool:
    """For an operator of torch.distributed: whether it hands tensors to other ranks."""
    return not any(word in operator for word in _SENDS_NOTHING)


def is_input(argument: str) -> bool:
    return not argument.startswith("out")


def with_buffers_as_workspace(events: Iterable[Event]) -> Iterator[Event]:
    """Whatever a collective allocates is freed as it returns, like a kernel's workspace.

    In truth it lives a little longer, for as long as the backend's threads happen to take.
    """
    inside: list[str] = []
    buffers: dict[Free, None] = {}
    for event in events:
        if type(event) is Operator and (inside or event.name.startswith(NAMESPACE)):
            inside.append(event.name)
            if len(inside) > 1:
                continue
        elif inside and type(event) is End:
            inside.pop()
            if inside:
                continue
            yield from buffers
            buffers.clear()
        elif inside and type(event) is Allocate:
            buffers[Free(event.device, event.address)] = None
        elif inside and type(event) is Free:
            buffers.pop(event, None)
        # A dispatch mode or a tensor subclass passes the call on, and both are recorded.
        elif type(event) is BytesSent and inside and inside.count(inside[-1]) > 1:
            continue
        yield event


def _has_collective(root: ProfilerEvent) -> bool:
    waiting = [root]
    while waiting:
        item = waiting.pop()
        if item.name.startswith(NAMESPACE):
            return True
        waiting += item.children
    return False


def _sent(name: str, inputs: list[object]) -> BytesSent:
    names = argument_names(find_operator(name).default)
    tensors = [
        tensor
        for value, argument in zip(inputs, names, strict=True)
        for tensor in (value if type(value) is list else [value])
        if is_input(argument) and type(tensor) is profiler.TensorMetadata
    ]
    size = sum(prod(tensor.sizes) * tensor.dtype.itemsize for tensor in tensors)
    return BytesSent(str(tensors[0].device) if tensors else "cpu", size)


def _exclude_call(frame: FrameType) -> OnReturn:
    """DTensor first runs an operator on fake tensors of the whole size, and caches the outcome."""
    excluded = ExitStack()
    excluded.enter_context(PROFILER.excluded())
    return lambda value: excluded.close()
