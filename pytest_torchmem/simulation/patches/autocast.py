"""CUDA's autocast, which casts other operators than the CPU's does.

Each operator's policy is in the registry of kernels.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.kernels.registry import kernel_of
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.torch_compat import dispatcher
from pytest_torchmem.torch_compat.dispatcher import OpOverload, name_of, named_arguments
from pytest_torchmem.torch_compat.modes import without_autocast
from pytest_torchmem.torch_compat.tensors import is_view, map_tensors


class Autocast:
    """Puts CUDA's rules in place of the CPU's, since to torch every fake tensor is on the CPU."""

    def __init__(self) -> None:
        self._cast_weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def install(self, patcher: Patcher) -> None:
        cuda, cpu = operators()
        kernels: dict[OpOverload, Any] = dict.fromkeys(cpu, torch.library.fallthrough_kernel)
        kernels |= {operator: partial(self._run, operator) for operator in cuda}
        patcher.enter_context(dispatcher.overriding_kernels("AutocastCPU", kernels))
        patcher.wrap(torch, "clear_autocast_cache", self._clear_cache)
        patcher.callback(self._cast_weights.clear)
        patcher.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        for name in ("is_autocast_enabled", "set_autocast_enabled"):
            patcher.wrap(torch, name, _on_cpu)
        for name in ("get_autocast_dtype", "set_autocast_dtype"):
            patcher.wrap(torch, name, _on_cpu)

    def _clear_cache(self, original: Callable[[], None]) -> None:
        self._cast_weights.clear()
        original()

    def _run(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        policy = kernel_of(name_of(operator)).autocast
        if policy == "error":
            raise RuntimeError(
                "CUDA's autocast refuses binary_cross_entropy and BCELoss as unsafe. Use "
                "binary_cross_entropy_with_logits or BCEWithLogitsLoss."
            )
        lower = torch.get_autocast_dtype("cpu")
        with without_autocast():
            if policy == "fp32_result":
                given = named_arguments(operator, args, kwargs)
                if _is_eligible(args[0]) and given.get("dtype") is None:
                    given["dtype"] = torch.float32
                return operator(**given)
            if policy == "widest":
                wide = any(tensor.dtype is torch.float32 for tensor in tensors_in((args, kwargs)))
                dtype = torch.float32 if wide else lower
            else:
                dtype = {"lower": lower, "fp16": torch.float16, "fp32": torch.float32}[policy]
            cast = partial(self._cast, dtype, may_cache=dtype is lower and policy != "fp16")
            args, kwargs = map_tensors(cast, (args, kwargs))
            return operator(*args, **kwargs)

    def _cast(self, dtype: torch.dtype, tensor: torch.Tensor, *, may_cache: bool) -> torch.Tensor:
        if not _is_eligible(tensor) or tensor.dtype is dtype:
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and not is_view(tensor)
        cache_is_on = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (may_cache and cache_is_on and is_weight and tensor.dtype is torch.float32):
            return tensor.to(dtype)
        if id(tensor) not in self._cast_weights:
            self._cast_weights[id(tensor)] = tensor, tensor.to(dtype)
        return self._cast_weights[id(tensor)][1]


@cache
def operators() -> tuple[set[OpOverload], set[OpOverload]]:
    """The operators that CUDA's autocast handles, and those that the CPU's does."""
    cuda, cpu = map(dispatcher.aten_operators_with, ("AutocastCUDA", "AutocastCPU"))
    # Only a build with cuDNN registers this one.
    return cuda | {torch.ops.aten._cudnn_rnn.default}, cpu


def _on_cpu(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With no device type, these functions mean CUDA."""
    if not args or not isinstance(args[0], str):
        args = (kwargs.pop("device_type", "cuda"), *args)
    return original("cpu" if args[0] == "cuda" else args[0], *args[1:], **kwargs)


def _is_eligible(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64
