"""Makes this process rank 0 of a job whose other ranks do not run."""

import os
from functools import wraps
from typing import Any

import torch


def install(world_size: int, local_world_size: int) -> None:
    """Sets what torchrun would set, and replaces the rendezvous with a store in this process."""
    os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="localhost", MASTER_PORT="0")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(local_world_size))
    distributed: Any = torch.distributed
    original = distributed.init_process_group

    @wraps(original)
    def init_process_group(backend: str | None = None, *args: object, **kwargs: object) -> None:
        if "gloo" in str(backend):
            raise ValueError(
                f"the backend {backend!r} would wait for ranks that do not run on a virtual GPU. "
                "Use 'nccl'."
            )
        alone = {"store": distributed.HashStore(), "rank": 0, "world_size": world_size}
        original(backend or "nccl", **kwargs | alone | {"init_method": None})

    distributed.init_process_group = init_process_group
