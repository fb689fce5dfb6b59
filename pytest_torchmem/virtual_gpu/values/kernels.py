"""The kernels that stand in front of torch's CUDA kernels."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pytest_torchmem.events import SourceLine
from pytest_torchmem.recording.tracing.frames import is_user_code, module_name
from pytest_torchmem.recording.tracing.tracer import running_frames
from pytest_torchmem.torch_compat.cuda_kernels import OriginalKernel
from pytest_torchmem.torch_compat.modes import never_compile, without_torch_function
from pytest_torchmem.torch_compat.process_groups import AGREEMENT_CHECKS
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes
from pytest_torchmem.virtual_gpu.values.hiding import hidden, without_line_tracer
from pytest_torchmem.virtual_gpu.values.operators import (
    CudaOperator,
    NamedArguments,
    select_places,
    tensors_in,
    with_number_tensors,
)
from pytest_torchmem.virtual_gpu.values.results import PendingResults

_NUMBERS = (int, float, bool, complex)
_SEED_MIXER = 0x9E3779B97F4A7C15


class _RunningKernels(threading.local):
    """What torch's CUDA kernels on this thread are in the middle of."""

    outermost: CudaOperator | None = None
    answer: int | None = None
    """What the running kernel gets when it reads a size that it has no way to compute."""
    has_read = False
    """Whether a kernel has read a value or a shape from the device since this was cleared."""


@dataclass
class VirtualValues:
    """The state that all kernels share."""

    memory: DeviceBytes
    on_made_up_read: Callable[[SourceLine | None], None]
    running: _RunningKernels = field(default_factory=_RunningKernels)
    after_kernel: Callable[[CudaOperator, Any], None] | None = None
    """Gets each operator and its result, on its thread, before the operator returns."""

    def check_read(self, tensor: Tensor) -> None:
        """Call this when the tensor's values reach the host, or decide a shape."""
        outermost, self.running.has_read = self.running.outermost, True
        # A kernel's checks of its own arguments are not the program's reads.
        if outermost is not None and not outermost.is_shaped_by_values:
            return
        if tensor.is_cuda and not self.memory.is_true(tensor):
            self.report_read()

    def report_read(self) -> None:
        line = None
        for frame in running_frames(sys._getframe()):
            # The ranks of a job that works pass these, as ours do.
            if (module_name(frame), frame.f_code.co_name) in AGREEMENT_CHECKS:
                return
            if is_user_code(frame):
                line = SourceLine(frame.f_code.co_filename, frame.f_lineno)
                break
        self.on_made_up_read(line)


class ValueKernel:
    """Runs the original kernel for its allocations, and lets a handler supply the values."""

    def __init__(
        self, values: VirtualValues, name: str, key: str, handler: "KernelHandler"
    ) -> None:
        self.values = values
        self._name, self._handler = name, handler
        self._original = OriginalKernel(name, key)

    @cached_property
    def operator(self) -> CudaOperator:
        return CudaOperator(self._name)

    @never_compile
    def __call__(self, keys: object, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(self.operator.schema.names, args, strict=False))
        with without_torch_function():
            result = without_line_tracer(self._handler, self, keys, kwargs)
            if after_kernel := self.values.after_kernel:
                after_kernel(self.operator, result)
            return result

    def run_original(self, keys: object, arguments: NamedArguments) -> Any:
        operator, running = self.operator, self.values.running
        for name in operator.schema.tensors:
            if type(arguments.get(name)) in _NUMBERS:
                arguments = hidden(with_number_tensors, operator, arguments)
                break
        outer = running.outermost
        running.outermost = outer or operator
        try:
            return self._original(keys, arguments)
        finally:
            running.outermost = outer


KernelHandler: TypeAlias = Callable[[ValueKernel, object, NamedArguments], Any]


def compute(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """The handler of all ordinary operators."""
    operator, memory = kernel.operator, kernel.values.memory
    pending = PendingResults(memory, operator.call(arguments))
    seed = _next_seed(arguments) if operator.is_random and memory.captured is None else None
    returned = kernel.run_original(keys, arguments)
    pending.finish(returned, seed)
    return returned


def compute_for_each(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """Splits the lists, so that their large and made-up tensors do not spoil the others."""
    operator, values = kernel.operator, kernel.values
    given = (arguments.get(name) for name in operator.schema.tensors)
    lists = [value for value in given if type(value) is list and value]
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for place, tensors in enumerate(zip(*lists, strict=False)):
        groups[_kind_of(values.memory, tensors)].append(place)
    calls = [operator.call(select_places(arguments, places)) for places in groups.values()]
    pending = [PendingResults(values.memory, call) for call in calls]
    returned = kernel.run_original(keys, arguments)
    for places, call, results in zip(groups.values(), calls, pending, strict=True):
        if not all(tensor.is_cuda for tensor in call.written):
            for tensor in call.read:
                values.check_read(tensor)
        results.finish(returned and [returned[place] for place in places], None)
    return returned


def _kind_of(memory: DeviceBytes, tensors: Sequence[Tensor]) -> object:
    if not all(map(memory.can_hold_values, tensors)):
        return None if tensors[0].is_cuda else "host"
    return tuple((tensor.is_cuda, memory.is_true(tensor)) for tensor in tensors)


def _next_seed(arguments: NamedArguments) -> int:
    """From the state of CUDA's generator, which its kernel advances and a checkpoint restores."""
    generator = arguments.get("generator")
    if generator is None or generator.device.type != "cuda":
        devices = (
            tensor.device.index for tensor in tensors_in(arguments.values()) if tensor.is_cuda
        )
        generator = torch.cuda.default_generators[next(devices, torch.cuda.current_device())]
    mixed = (generator.initial_seed() * _SEED_MIXER + generator.get_offset()) * _SEED_MIXER
    return int(mixed % 2**64 >> 32)  # The CPU's generator uses 32 bits.
