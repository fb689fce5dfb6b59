"""Makes this process rank 0 of a job whose other ranks do not run."""

import inspect
from functools import wraps
from typing import Any

import torch


def install(world_size: int) -> None:
    """Replaces the rendezvous with a store in this process."""
    distributed: Any = torch.distributed
    original_init, original_new_group = distributed.init_process_group, distributed.new_group

    @wraps(original_init)
    def init_process_group(backend: str | None = None, *args: object, **kwargs: object) -> None:
        _refuse_gloo(backend)
        alone = {"store": distributed.HashStore(), "rank": 0, "world_size": world_size}
        # With a device_id, subgroups come from ncclCommSplit, which does not tell us their size.
        unused = {"init_method": None, "device_id": None}
        original_init(backend or "nccl", **kwargs | alone | unused)

    @wraps(original_new_group)
    def new_group(*args: object, **kwargs: object) -> object:
        given = inspect.signature(original_new_group).bind(*args, **kwargs).arguments
        _refuse_gloo(given.get("backend"))
        return original_new_group(*args, **kwargs)

    # Each of these has its own reference to them.
    for module in (distributed, distributed.distributed_c10d, distributed.device_mesh):
        module.init_process_group, module.new_group = init_process_group, new_group


def _refuse_gloo(backend: object) -> None:
    if "gloo" in str(backend).lower():
        raise ValueError(
            f"the backend {backend!r} would wait for ranks that do not run on a virtual GPU. "
            "Use 'nccl'."
        )
