"""Inside torch.distributed: FSDP2's parameters, functional collectives and the fake backend."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pytest_torchmem.torch_compat.dispatcher import OpOverload
from pytest_torchmem.torch_compat.modes import without_dispatch_modes

GLOO_THREAD_NAME = b"pt_gloo_runloop"
COLLECTIVE_NAMESPACES = ("c10d::", "c10d_functional::", "_c10d_functional", "_dtensor::")
FUNCTIONAL_WAIT = "_c10d_functional::wait_tensor"
FUNCTIONAL_HOLDING_INPUTS = ("_c10d_functional::all_gather", "_c10d_functional::all_to_all")
SHAPE_INFERENCE = ("propagate_op_sharding_non_cached", "_propagate_tensor_meta_non_cached")


def fsdp_params(module: nn.Module) -> Iterator[tuple[nn.Module, str, object]]:
    """If ``fully_shard`` was applied to it: each parameter's module, name and ``FSDPParam``."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        for fsdp_param in group.fsdp_params:
            info = fsdp_param._module_info
            yield info.module, info.param_name, fsdp_param
            for other, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield other, name, fsdp_param


def fsdp_tensors(fsdp_param: Any) -> tuple[Tensor, list[Tensor]]:
    """The sharded parameter, and the unsharded copies and gradients that FSDP holds beside it."""
    whole = getattr(fsdp_param, "_unsharded_param", None)
    others = (
        whole,
        None if whole is None else whole.grad,
        fsdp_param.unsharded_accumulated_grad,
        getattr(fsdp_param, "_sharded_post_forward_param_data", None),
    )
    return fsdp_param.sharded_param, [tensor for tensor in others if tensor is not None]


def load_fake_collective(operator: OpOverload) -> None:
    """Older torch keeps the meta kernels of collectives in a module that is slow to import."""
    if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        with without_dispatch_modes():
            importlib.import_module("torch.distributed._tools.fake_collectives")


class DistributedParts(NamedTuple):
    """What it takes to run one rank of a process group without the others."""

    fake_store: Callable[[], Any]
    propagator: type
    """Its `SHAPE_INFERENCE` methods try an operator on tensors of the unsharded size."""
    forget_shardings: Callable[[], None]


def distributed_parts() -> DistributedParts:
    """Importing these takes a second."""
    from torch.distributed.tensor import DTensor, debug
    from torch.testing._internal.distributed.fake_pg import FakeStore

    propagator = DTensor._op_dispatcher.sharding_propagator
    forget = getattr(debug, "_clear_sharding_prop_cache", None)
    forget = forget or propagator.propagate_op_sharding.cache.cache_clear
    return DistributedParts(FakeStore, type(propagator), forget)
