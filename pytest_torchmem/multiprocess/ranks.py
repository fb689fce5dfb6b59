"""Which rank a process is, and how that becomes part of a measurement's name."""

import os
import re
import sys
from typing import NamedTuple

VIRTUAL_RUN_ID = "virtual-gpu"
_SUFFIX = re.compile(r" \(rank (\d+) of (\d+)\)$")


class Rank(NamedTuple):
    number: int
    world_size: int
    """Part of the name too: a shard's size depends on it."""

    def __str__(self) -> str:
        return f"rank {self.number} of {self.world_size}"


def with_rank(rank: Rank | None, name: str) -> str:
    return name if rank is None or rank_in(name) else f"{name} ({rank})"


def rank_in(name: str) -> Rank | None:
    found = _SUFFIX.search(name)
    return Rank(int(found[1]), int(found[2])) if found else None


def launched_rank() -> Rank | None:
    """What torchrun, or a launcher like it, has told this process."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(world_size) > 1:
        return Rank(int(rank), int(world_size))
    return None


def plays_first_rank() -> bool:
    """Whether torchrun's variables come from the virtual GPU, so that no other rank runs."""
    return os.environ.get("TORCHELASTIC_RUN_ID") == VIRTUAL_RUN_ID


def rank_in_group() -> Rank | None:
    """``None`` also in a fake process group, which has just this one process."""
    # No import, since the plugin must not load torch. Not torch.distributed, which tests mock.
    distributed = sys.modules.get("torch.distributed.distributed_c10d")
    if not (distributed and distributed.is_initialized()):
        return None
    if distributed.get_world_size() == 1 or "fake" in distributed.get_backend():
        return None
    return Rank(distributed.get_rank(), distributed.get_world_size())
