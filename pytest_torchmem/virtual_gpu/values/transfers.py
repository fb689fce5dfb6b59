"""Handlers of the operators that allocate device memory, or carry its values to the host."""

from functools import partial
from typing import Any

import torch

from pytest_torchmem.torch_compat.cuda_kernels import storage_size
from pytest_torchmem.virtual_gpu.values.cpu_kernels import map_arguments, run_on_cpu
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
    size, kept = storage_size(tensor), None
    if tensor.numel() and tensor.is_contiguous() and memory.is_true(tensor):
        kept = hidden(lambda: memory.on_host(tensor).flatten().clone())
    result = kernel.run_original(keys, arguments)
    if storage_size(tensor) != size:
        memory.forget(tensor)
        if kept is not None:
            hidden(lambda: memory.write(tensor.as_strided(kept.shape, (1,)), kept, true=True))
    return result


def copy(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    target, source, memory = arguments["self"], arguments["src"], kernel.values.memory
    if target.is_cuda:
        outermost = kernel.values.running.outermost
        # NCCL gathers into a buffer of its own, and copies from that.
        if outermost and "gather" in outermost.name and outermost.namespace == "c10d":
            hidden(memory.keep_bytes, source)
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
    return hidden(lambda: values.memory.on_host(tensor.as_strided((), ())).item())


def predicate(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> bool:
    """For ``equal`` and the like, which return a Python bool. Of large tensors, it is true."""
    values, read = kernel.values, kernel.operator.call(arguments).read
    kernel.run_original(keys, arguments)
    if kernel.operator.name == "equal" and read[0].shape != read[1].shape:
        return False
    if not all(map(values.memory.is_small, read)):
        values.report_read()
        return True
    if (made_up := next((one for one in read if not values.memory.is_true(one)), None)) is not None:
        values.check_read(made_up)
    on_host = partial(map_arguments, values.memory.on_host, arguments)
    return bool(hidden(lambda: run_on_cpu(kernel.operator, on_host(), None)))


def check_assertion(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> None:
    """A real GPU stops with a device-side assertion. Made-up values prove nothing."""
    tensor, memory = arguments["self"], kernel.values.memory
    kernel.run_original(keys, arguments)
    if memory.is_true(tensor) and not hidden(lambda: memory.on_host(tensor).item()):
        raise RuntimeError(f"device-side assert triggered: {arguments.get('assert_msg', '')}")


def with_scalar_on_device(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """These kernels put their number on the device, in a form that torch cannot pass to Python."""
    schema = kernel.operator.schema
    name = "element" if "element" in arguments else "self"
    tensor, number = arguments[schema.tensors[0]], arguments[name]
    dtype = torch.result_type(tensor, number)
    given = arguments | {name: torch.full((), number, dtype=dtype, device=tensor.device)}
    first, second = (given.pop(one) for one in schema.names[:2])
    return schema.operator.overloadpacket(first, second, **given)
