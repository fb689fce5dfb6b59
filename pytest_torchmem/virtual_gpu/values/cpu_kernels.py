"""Runs a CUDA operator's arithmetic on the CPU."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import takes_numbers_as_tensors
from pytest_torchmem.virtual_gpu.values.equivalents.registry import EQUIVALENTS
from pytest_torchmem.virtual_gpu.values.operators import (
    CudaOperator,
    NamedArguments,
    tensors_in,
    with_number_tensors,
)

_CPU = torch.device("cpu")
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
# CUDA accumulates these in fp32. In half precision the CPU is slow, or keeps coarser statistics.
_ACCUMULATES = re.compile(r"(b?add)?b?m[mv]_?$|.*(conv|attention|rnn|_cell|_mm|[hrps]_norm)")


def run_on_cpu(operator: CudaOperator, arguments: NamedArguments, seed: int | None) -> Any:
    """The operator's results. Its tensors are on the host already, and are written in place."""
    if arguments.get("device") is not None:
        arguments["device"] = _CPU
    if seed is not None:
        if "generator" not in operator.schema.names and operator.name not in EQUIVALENTS:
            raise NotImplementedError("it would draw from the user's CPU generator")
        arguments["generator"] = torch.Generator().manual_seed(seed)
    if not takes_numbers_as_tensors(operator.name):
        arguments = with_number_tensors(operator, arguments)
    if not any(tensor.dtype in _WIDER for tensor in tensors_in(arguments.values())):
        return _run(operator, arguments)
    if not _ACCUMULATES.match(operator.name):
        try:
            return _run(operator, arguments)
        except RuntimeError:  # The CPU lacks many kernels for half precision.
            pass
    wide = map_arguments(_widen, arguments)
    results = _run(operator, wide)
    for narrow, result in zip(
        operator.call(arguments).written, operator.call(wide).written, strict=True
    ):
        narrow.copy_(result)
    return results


def map_arguments(change: Callable[[Tensor], Tensor], arguments: NamedArguments) -> NamedArguments:
    return {name: _changed(change, value) for name, value in arguments.items()}


def _changed(change: Callable[[Tensor], Tensor], value: object) -> object:
    if isinstance(value, Tensor):
        return change(value)
    return [_changed(change, part) for part in value] if type(value) is list else value


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def _run(operator: CudaOperator, arguments: NamedArguments) -> Any:
    if (equivalent := EQUIVALENTS.get(operator.name)) is None:
        return operator.schema.operator(**arguments)
    results = equivalent(**{**operator.schema.defaults, **arguments})
    outs = tensors_in(arguments[name] for name in operator.schema.outs)
    if outs:
        for out, result in zip(outs, tensors_in([results]), strict=True):
            if out.numel():
                out.copy_(result)
    return results
