"""Collectives, which write to their tensors without saying so in their schemas."""

from typing import Any

from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import process_group_of
from pytest_torchmem.torch_compat.process_groups import finished, unconnected_group
from pytest_torchmem.virtual_gpu.values import equal_ranks
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes
from pytest_torchmem.virtual_gpu.values.hiding import hidden
from pytest_torchmem.virtual_gpu.values.kernels import KernelHandler, ValueKernel
from pytest_torchmem.virtual_gpu.values.operators import NamedArguments, tensors_in

_WRITE_NOTHING = ("c10d::send", "c10d::barrier", "c10d::monitored_barrier_")
_FROM_ROOT = ("c10d::broadcast_", "c10d::scatter_")


def handler_of(name: str) -> KernelHandler | None:
    """For CUDA tensors. ``name`` is without its namespace, ``c10d``."""
    return _communicate if _is_collective(f"c10d::{name}") else None


def cpu_handler_of(name: str) -> KernelHandler | None:
    return _communicate_on_cpu if _is_collective(name) else None


def _is_collective(name: str) -> bool:
    return name in _WRITE_NOTHING or (name.startswith("c10d::") and name.endswith("_"))


def _outputs_and_inputs(
    kernel: ValueKernel, arguments: NamedArguments
) -> tuple[list[Tensor], list[Tensor]]:
    names = kernel.operator.schema.tensors
    inputs = tensors_in(arguments[name] for name in names if name.startswith("input"))
    return tensors_in([arguments[names[0]]]), inputs


def _communicate_on_cpu(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    if place := unconnected_group(arguments["process_group"], "cpu"):
        return _instead_of_gloo(kernel, arguments, place)
    return kernel.run_original(keys, arguments)


def _instead_of_gloo(kernel: ValueKernel, arguments: NamedArguments, place: tuple[int, int]) -> Any:
    name, memory = kernel.operator.name, kernel.values.memory
    outputs, inputs = _outputs_and_inputs(kernel, arguments)
    is_root = name in _FROM_ROOT and arguments["root_rank"] == place[0]
    is_ours = is_root or place[1] == 1
    if name not in _WRITE_NOTHING:
        is_true = is_ours and all(map(memory.is_true, filter(_is_cuda, inputs or outputs)))
        _answer(kernel, arguments, place)
        for tensor in filter(_is_cuda, outputs):
            memory.mark(tensor, true=is_true)
    return finished(name, arguments[kernel.operator.schema.names[0]], outputs)


def _is_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _answer(kernel: ValueKernel, arguments: NamedArguments, place: tuple[int, int]) -> None:
    memory, (outputs, inputs) = kernel.values.memory, _outputs_and_inputs(kernel, arguments)

    def on_host() -> None:
        tensors = [*map(memory.on_host, outputs)], [*map(memory.on_host, inputs)]
        equal_ranks.answer(kernel.operator.name, arguments, *tensors, place)

    if all(map(memory.can_hold_values, filter(_is_cuda, (*outputs, *inputs)))):
        hidden(on_host)


def _communicate(kernel: ValueKernel, keys: object, arguments: NamedArguments) -> Any:
    """What other ranks would send is made up. NCCL's stand-in makes it agree with what we hold."""
    if place := unconnected_group(arguments["process_group"], "cuda"):
        return _instead_of_gloo(kernel, arguments, place)
    name, memory = kernel.operator.name, kernel.values.memory
    backend, rank, size = process_group_of(arguments["process_group"])
    is_root = name in _FROM_ROOT and arguments["root_rank"] == rank
    # A real gloo has real peers. It moves values with ordinary copies, as a root does its own.
    if is_root or name in _WRITE_NOTHING or "Gloo" in backend:
        return kernel.run_original(keys, arguments)
    outputs, inputs = _outputs_and_inputs(kernel, arguments)
    is_alone = size == 1 and memory.captured is None
    if is_alone and "reduce" in name:  # First, since NCCL may scale the result.
        hidden(_pass_on, memory, outputs, inputs)
        return kernel.run_original(keys, arguments)
    for tensor in filter(memory.can_hold_values, (*inputs, *outputs)):
        hidden(memory.on_host, tensor)
    result = kernel.run_original(keys, arguments)
    if is_alone:
        hidden(_pass_on, memory, outputs, inputs)
    else:
        if name == "c10d::gather_":  # NCCL is only told to receive, and not what the peers hold.
            _answer(kernel, arguments, (rank, size))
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
