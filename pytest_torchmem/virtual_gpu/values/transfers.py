"""Handlers of the operators that allocate device memory, or carry its values to the host."""

from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import storage_size
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes, storage_address
from pytest_torchmem.virtual_gpu.values.hiding import hidden
from pytest_torchmem.virtual_gpu.values.kernels import ValueKernel, compute
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments


def allocate(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    result = kernel.run_original(keys, arguments)
    kernel.values.memory.forget(result)
    return result


def resize(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """A storage that grows moves, and keeps its values."""
    tensor, memory = arguments["self"], kernel.values.memory
    size, shape = storage_size(tensor), (tensor.numel(),)
    kept = None
    if tensor.numel() and tensor.is_contiguous() and memory.is_true(tensor):
        kept = hidden(lambda: memory.on_host(tensor).reshape(shape).clone())
    result = kernel.run_original(keys, arguments)
    if storage_size(tensor) != size:
        memory.forget(tensor)
        if kept is not None and tensor.is_contiguous() and memory.can_hold_values(tensor):
            hidden(lambda: write_values(memory, tensor.as_strided(shape, (1,)), kept, true=True))
    return result


def copy(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    target, source, memory = arguments["self"], arguments["src"], kernel.values.memory
    if target.is_cuda:
        return compute(kernel, keys, arguments)
    if target.device.type != "cpu":
        return kernel.run_original(keys, arguments)
    kernel.values.check_read(source)
    result = kernel.run_original(keys, arguments)
    if memory.is_small(source) or memory.is_written(source):
        hidden(lambda: target.copy_(memory.on_host(source)))
    return result


def item(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    tensor, values = arguments["self"], kernel.values
    kernel.run_original(keys, arguments)
    if values.running.answer is not None:
        return values.running.answer
    values.check_read(tensor)
    first = hidden(lambda: values.memory.on_host(tensor.as_strided((), ())).item())
    return first


def check_assertion(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> None:
    """A real GPU stops with a device-side assertion. Made-up values prove nothing."""
    tensor, memory = arguments["self"], kernel.values.memory
    kernel.run_original(keys, arguments)
    if memory.is_true(tensor) and not hidden(lambda: memory.on_host(tensor).item()):
        raise RuntimeError(f"device-side assert triggered: {arguments.get('assert_msg', '')}")


def with_scalar_on_device(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """These kernels put their number on the device, in a form that torch cannot pass to Python."""
    schema = kernel.operator.schema
    tensor, number = arguments[schema.tensors[0]], arguments[name := _number_name(arguments)]
    dtype = torch.result_type(tensor, number)
    on_device = torch.full((), number, dtype=dtype, device=tensor.device)
    given = arguments | {name: on_device}
    first, second = (given.pop(one) for one in schema.names[:2])
    return schema.operator.overloadpacket(first, second, **given)


def _number_name(arguments: NamedArguments) -> str:
    return "element" if "element" in arguments else "self"


def write_values(memory: DeviceBytes, tensor: Tensor, values: Tensor, *, true: bool) -> None:
    """Runs CPU operators."""
    if storage_address(tensor) and memory.can_hold_values(tensor):
        memory.on_host(tensor, to_overwrite=True).copy_(values)
        memory.mark(tensor, true=true)
    else:
        memory.mark(tensor, true=False)
