"""Handlers of the operators whose kernels read the size of their result from the device.

Boolean indexing and ``masked_select`` call ``nonzero``. ``bincount`` and ``repeat_interleave`` get
their sizes from ordinary operators, and so need nothing here.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.virtual_gpu.values.cpu_kernels import map_arguments, run_on_cpu
from pytest_torchmem.virtual_gpu.values.hiding import hidden
from pytest_torchmem.virtual_gpu.values.kernels import ValueKernel, compute
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments


def nonzero(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Tensor:
    """The original would take its count from bytes that no kernel wrote, so it cannot run."""
    tensor, memory = arguments["self"], kernel.values.memory
    true = _check_shape(kernel, tensor)
    if memory.is_small(tensor):
        found = hidden(lambda: memory.on_host(tensor).nonzero())
    else:
        found = hidden(lambda: torch.empty(0, tensor.ndim, dtype=torch.int64, device="cpu"))
    result: Tensor | None = arguments.get("out")
    if result is None:
        result = torch.empty(0, dtype=torch.int64, device=tensor.device)
    if result.shape != found.shape:
        # CUDA stores each dimension's indices together.
        result.resize_(found.shape[::-1]).as_strided_(found.shape, (1, max(len(found), 1)))
    hidden(lambda: memory.write(result, found, true=true))
    return result


def unique(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    tensor, values = arguments["self"], kernel.values
    true = _check_shape(kernel, tensor)
    dim = arguments.get("dim")
    is_small = values.memory.is_small(tensor)
    found = hidden(_unique_on_cpu, kernel, arguments, is_small)
    if dim is None and tensor.dtype is not torch.bool:
        values.running.answer = found[0].numel()
        try:
            results = kernel.run_original(keys, arguments)
        finally:
            values.running.answer = None
    else:  # These kernels count in ways that we cannot answer.
        shapes = [value.shape for value in found]
        if not is_small and found[1].numel():
            shapes[1] = tensor.shape if dim is None else (tensor.shape[dim],)
        results = tuple(
            torch.empty(shape, dtype=value.dtype, device=tensor.device)
            for shape, value in zip(shapes, found, strict=True)
        )
    for result, value in zip(results, found, strict=True):
        values.memory.forget(result)
        if is_small and result.shape == value.shape:
            hidden(partial(values.memory.write, result, value, true=true))
    return results


def extension(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """An operator such as ``nms`` may size its result by what its kernels have not written."""
    values, call = kernel.values, kernel.operator.call(arguments)
    values.running.has_read = False
    result = compute(kernel, keys, arguments)
    if not values.running.has_read:
        return result
    true = False
    if (
        isinstance(result, Tensor)
        and not call.written
        and all(map(values.memory.is_small, call.read))
    ):
        on_host = partial(map_arguments, values.memory.on_host, arguments)
        with suppress(RuntimeError):  # It has no CPU kernel.
            found = hidden(lambda: run_on_cpu(kernel.operator, on_host(), None))
            true = all(values.memory.is_true(one) for one in call.read if one.is_cuda)
            hidden(partial(values.memory.write, result.resize_(found.shape), found, true=true))
    if not true:
        values.report_read()
    return result


def _unique_on_cpu(kernel: ValueKernel, arguments: NamedArguments, is_small: bool) -> Any:
    """A large tensor counts as one element, or one slice, repeated."""
    tensor, dim = arguments["self"], arguments.get("dim")
    if is_small:
        host = kernel.values.memory.on_host(tensor)
    else:
        shape = [1] if dim is None else list(tensor.shape)
        shape[dim or 0] = 1
        host = torch.zeros(shape, dtype=tensor.dtype, device="cpu")
    return run_on_cpu(kernel.operator, arguments | {"self": host}, None)


def _check_shape(kernel: ValueKernel, tensor: Tensor) -> bool:
    """Reports a made-up shape even inside another kernel, whose memory then depends on it."""
    memory, kernel.values.running.has_read = kernel.values.memory, True
    if not (true := memory.is_small(tensor) and memory.is_true(tensor)):
        kernel.values.report_read()
    return true
