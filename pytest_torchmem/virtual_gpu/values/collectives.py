"""Collectives, which write to their tensors without saying so in their schemas."""

from typing import Any

from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import process_group_of
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes
from pytest_torchmem.virtual_gpu.values.hiding import hidden
from pytest_torchmem.virtual_gpu.values.kernels import KernelHandler, ValueKernel
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments, tensors_in


def handler_of(name: str) -> KernelHandler | None:
    return _communicate if name.endswith("_") else None


def _communicate(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """What other ranks would send is made up. NCCL's stand-in makes it agree with what we hold."""
    backend, rank, size = process_group_of(arguments["process_group"])
    is_root = kernel.operator.name == "c10d::broadcast_" and arguments["root_rank"] == rank
    # Gloo has real peers, and moves its values with ordinary copies.
    if is_root or "Gloo" in backend:
        return kernel.run_original(keys, arguments)
    memory, names = kernel.values.memory, kernel.operator.schema.tensors
    outputs = tensors_in([arguments[names[0]]])
    inputs = tensors_in(arguments[name] for name in names if name.startswith("input"))
    is_alone = size == 1 and memory.captured is None
    if is_alone and "reduce" in kernel.operator.name:  # First, since NCCL may scale the result.
        hidden(_pass_on, memory, outputs, inputs)
        return kernel.run_original(keys, arguments)
    for tensor in filter(memory.can_hold_values, (*inputs, *outputs)):
        hidden(memory.on_host, tensor)
    result = kernel.run_original(keys, arguments)
    if is_alone:
        hidden(_pass_on, memory, outputs, inputs)
    else:
        for tensor in outputs:
            memory.spoil(tensor)
    return result


def _pass_on(memory: DeviceBytes, outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """A group of one gets back what it sent."""
    for output, source in zip(outputs, inputs, strict=False):
        if memory.is_small(source) and source.numel() == output.numel():
            sent = memory.on_host(source).reshape(output.shape).clone()
            memory.write(output, sent, true=memory.is_true(source))
        else:
            memory.spoil(output, overwritten=True)
