"""The kernels of tensors that have our dispatch key. Each defers its work, or has it done first."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pytest_torchmem.programs.host_weights.deferral import defer, is_ordinary
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.storages import DeferredStorages
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.cuda_kernels import takes_numbers_as_tensors
from pytest_torchmem.torch_compat.modes import never_compile, without_torch_function
from pytest_torchmem.virtual_gpu.values.cpu_kernels import map_arguments
from pytest_torchmem.virtual_gpu.values.hiding import without_line_tracer
from pytest_torchmem.virtual_gpu.values.operators import (
    CudaOperator,
    NamedArguments,
    tensors_in,
    with_number_tensors,
)


class HostKernel:
    """One operator's kernel. Its handler gets the arguments by name."""

    def __init__(self, storages: DeferredStorages, name: str, handler: "HostHandler") -> None:
        self.storages, self._name, self._handler = storages, name, handler

    @cached_property
    def operator(self) -> CudaOperator:
        return CudaOperator(self._name)

    @never_compile
    def __call__(self, keys: object, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(self.operator.schema.names, args, strict=False))
        with without_torch_function():
            return without_line_tracer(self._handler, self, keys, kwargs)

    def run(self, /, **arguments: Any) -> Any:
        """None of the tensors may have the key."""
        if not takes_numbers_as_tensors(self.operator.name):
            arguments = with_number_tensors(self.operator, arguments)
        return self.operator.schema.operator(**arguments)

    def run_below(self, keys: object, arguments: NamedArguments) -> Any:
        """Runs torch's own kernel, which must not read a deferred tensor."""
        return host_tensors.below_key(self.operator.schema.operator, keys, arguments)


HostHandler: TypeAlias = Callable[[HostKernel, object, NamedArguments], Any]


def compute(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    """The handler of all operators that need values."""
    storages, operator = kernel.storages, kernel.operator
    # Other operators, such as collectives, do not always declare what they write.
    written = operator.schema.written if operator.namespace == "aten" else arguments
    for tensor in tensors_in(arguments.get(name) for name in written):
        storages.settle(tensor)
    return kernel.run(**map_arguments(storages.for_reading, arguments))


def write(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    """For operators that fill one tensor, element by element."""
    operator = kernel.operator
    (written,) = operator.schema.written
    target, call = arguments[written], operator.call(arguments)
    overwrites = not any(tensor is target for tensor in call.read)
    given = {"generator": None, **arguments} if "generator" in operator.schema.names else arguments
    is_copy = operator.name in ("copy_", "zero_")
    if _is_valid(kernel, arguments, target) and defer(
        kernel.storages, kernel.run, given, written, overwrites=overwrites, is_copy=is_copy
    ):
        return target
    return compute(kernel, keys, arguments)


def _is_valid(kernel: HostKernel, arguments: NamedArguments, target: Tensor) -> bool:
    """A call that torch would refuse has to fail now. One element shows all but a wrong shape."""
    tensors = tensors_in(arguments.values())
    if not all(map(is_ordinary, tensors)):
        return False
    if kernel.operator.schema.outs:
        # torch would resize `out` to the shape of the others.
        tensors = [tensor for tensor in tensors if tensor is not target] or tensors
    if _broadcast([tensor.shape for tensor in tensors]) != list(target.shape):
        return False

    def try_one_element() -> None:
        small = map_arguments(
            lambda one: torch.ones([1] * one.ndim, dtype=one.dtype, device="cpu"), arguments
        )
        if "generator" in kernel.operator.schema.names:
            small["generator"] = torch.Generator()
        kernel.run(**small)

    try:
        unrecorded(try_one_element)
    except RuntimeError:
        return False
    return True


def _broadcast(shapes: list[torch.Size]) -> list[int] | None:
    """``torch.broadcast_shapes`` imports sympy."""
    result = []
    for dim in range(-max(map(len, shapes)), 0):
        sizes = {shape[dim] for shape in shapes if len(shape) >= -dim} - {1}
        if len(sizes) > 1:
            return None
        result.append(sizes.pop() if sizes else 1)
    return result


def allocate(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    """For ``empty_like`` and its kin, by which ``zeros_like``, ``new_ones`` and others start."""
    storages = kernel.storages
    if (arguments.get("device") or arguments["self"].device).type == "cpu":
        on_meta = map_arguments(to_meta, arguments) | {"device": "meta", "pin_memory": None}
        if arguments.get("layout") in (None, torch.strided):
            like = unrecorded(partial(kernel.run, **on_meta))
            if storages.is_worth_deferring(like.nbytes):
                return storages.new_tensor(like, pinned=bool(arguments.get("pin_memory")))
    return kernel.run_below(keys, arguments)


def concatenate(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    """torch would first ask Linux for the result, which for FSDP1 may be the whole model."""
    storages, tensors = kernel.storages, arguments["tensors"]
    if all(map(is_ordinary, tensors)) and storages.is_worth_deferring(
        sum(t.nbytes for t in tensors)
    ):
        on_meta = map_arguments(to_meta, arguments)
        on_meta.pop("out", None)
        try:
            like = torch.cat(**on_meta)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return compute(kernel, keys, arguments)  # For the CPU's own error.
        result = arguments["out"] if "out" in arguments else storages.new_tensor(like)
        if (result.shape, result.dtype) == (like.shape, like.dtype) and defer(
            storages, torch.cat, arguments | {"out": result}, "out", overwrites=True, is_copy=True
        ):
            return result
    return compute(kernel, keys, arguments)


def pin(kernel: HostKernel, keys: object, arguments: NamedArguments) -> Any:
    tensor, storages = arguments["self"], kernel.storages
    if not (storages.of(tensor) and storages.is_worth_deferring(tensor.nbytes)):
        return compute(kernel, keys, arguments)
    return storages.new_tensor(to_meta(tensor), pinned=True).copy_(tensor)


def to_meta(tensor: Tensor) -> Tensor:
    return unrecorded(
        lambda: torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
    )
