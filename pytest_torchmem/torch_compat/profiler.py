"""torch's profiler without its Python wrapper, and the types of the events that it records."""

import ctypes
import gc
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch._C._profiler import _TensorMetadata

_C: Any = torch._C

record_range: Callable[[str], AbstractContextManager[object]] = _C._profiler._RecordFunctionFast
TensorMetadata = _TensorMetadata
OPERATOR_TAG: object = _C._profiler._EventType.TorchOp
DRIVER_TAG: object = _C._profiler._EventType.Kineto
OPERATOR_SCOPE: object = _C._profiler.RecordScope.FUNCTION
CHUNK_RANGE = "torchmem chunk"
ALLOCATION_NAME = "[memory]"
NODE_PREFIX = "autograd::engine::evaluate_function: "
PREPARE, ENABLE, DISABLE = "_prepare_profiler", "_enable_profiler", "_disable_profiler"
"""The names by which ``torch.autograd.profiler`` calls C++."""
LEAF_NODE = "torch::autograd::AccumulateGrad"


class EventFields(Protocol):
    """An allocation has the first four of these, and an operator has the rest."""

    device: torch.device
    ptr: int
    alloc_size: int
    """Negative for a free."""
    total_reserved: int
    scope: object
    sequence_number: int
    inputs: list[object]


class ProfilerEvent(Protocol):
    """A node of the profiler's event tree. Reading any attribute is a call into C++."""

    name: str
    overload_name: str
    tag: object
    start_tid: int
    start_time_ns: int
    end_time_ns: int
    correlation_id: int
    children: list["ProfilerEvent"]
    extra_fields: EventFields


class FlatEvent(Protocol):
    """The profiler's other view of an event, which has what the tree leaves out."""

    def correlation_id(self) -> int: ...
    def linked_correlation_id(self) -> int: ...
    def concrete_inputs(self) -> list[object]: ...
    def device_type(self) -> object: ...
    def duration_ns(self) -> int: ...


class ProfilerResults(Protocol):
    """All that the profiler recorded between a start and a stop."""

    def experimental_event_tree(self) -> list[ProfilerEvent]: ...
    def events(self) -> Sequence[FlatEvent]: ...


def _config(shapes: bool) -> object:
    return _C._profiler.ProfilerConfig(
        _C._profiler.ProfilerState.KINETO,
        shapes,
        True,  # profile_memory
        False,  # with_stack
        False,  # with_flops
        False,  # with_modules
        # On CUDA, a product's overload tells its result from cuBLAS's workspace.
        _C._profiler._ExperimentalConfig(capture_overload_names=shapes or _C._has_cuda),
    )


def start(shapes: bool, *, times: bool = False) -> None:
    profiler, config = _C._profiler, _config(shapes)
    # Allocations on every device are reported through the CPU activity.
    activities = {profiler.ProfilerActivity.CPU}
    if times and torch.cuda.is_available():
        activities.add(profiler.ProfilerActivity.CUDA)
    # Without record_function's ranges, so that the profiler can be restarted inside one.
    scopes = {OPERATOR_SCOPE, profiler.RecordScope.BACKWARD_FUNCTION}
    # Kineto logs each start and stop, unless it is told otherwise when it first loads.
    was_set = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        _C._autograd._prepare_profiler(config, activities)
        _C._autograd._enable_profiler(config, activities, scopes)
    finally:
        if not was_set:
            del os.environ["KINETO_LOG_LEVEL"]


stop: Callable[[], ProfilerResults] = _C._autograd._disable_profiler


def open_trace() -> None:
    """Gives Kineto a trace, in place of any that it has."""
    # Replacing a trace stops the profiler of the thread that does it.
    arguments = _config(False), {_C._profiler.ProfilerActivity.CPU}
    thread = threading.Thread(target=_C._autograd._prepare_profiler, args=arguments)
    thread.start()
    thread.join()


def stop_revived() -> None:
    """Stops a profiler again that autograd has put back, with the rest of a thread's state."""
    if _C._autograd._profiler_enabled():
        open_trace()
        stop()
        _C._autograd._clear_callbacks()  # The first stop used up the handle of its own.


def roots_of(results: ProfilerResults) -> list[ProfilerEvent]:
    """The outermost events, with the children of `CHUNK_RANGE` in its place.

    The tree leaves out an accelerator's allocations and frees unless they are inside a range, and
    tensors are usually freed between operators. So a recording keeps that range open throughout.
    """
    roots = []
    for root in results.experimental_event_tree():
        roots += root.children if root.name == CHUNK_RANGE else [root]
    return roots


def is_in_use() -> bool:
    """On any thread."""
    profiler = torch.autograd.profiler
    if _C._autograd._profiler_enabled() or profiler._is_profiler_enabled:
        return True
    # A profiler that is warming up is not enabled, yet starting another crashes the process. It can
    # only be found on the heap; the step tracker tells us when that search is worth its time.
    return "ProfilerStep" in profiler.KinetoStepTracker._step_dict and any(
        type(other) is profiler.profile and other.entered and other.kineto_results is None
        for other in gc.get_objects()
    )


def kernel_times(results: ProfilerResults) -> Counter[int]:
    """Nanoseconds on the accelerator, by the correlation id of the operator that spent them."""
    times: Counter[int] = Counter()
    if torch.cuda.is_available():
        for event in results.events():
            if event.device_type() == _C._autograd.DeviceType.CUDA:
                times[event.linked_correlation_id()] += event.duration_ns()
    return times


ERRORS_ONLY = 2
"""A level of torch's C++ log."""


@cache
def cpp_log_level() -> ctypes.c_int:
    """The threshold of torch's C++ log, which Python can otherwise set only before import."""
    for library in (Path(torch.__file__).parent / "lib").glob("*c10.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return ctypes.c_int()
