"""Lets the ranks that torchrun started exchange messages, with no process group.

A collective would be mixed up with the tests' own, and would hang if a rank never came. torchrun's
key-value store is there from start to end, and can be polled.
"""

import os
import time
from datetime import timedelta
from typing import Any

import torch

from pytest_torchmem.multiprocess.ranks import Rank

_POLL_INTERVAL = 0.005


class RankStore:
    """Each rank sets one message per topic, and waits for those of the others."""

    def __init__(self, rank: Rank, address: tuple[str, int], timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        dist: Any = torch.distributed
        store = dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout))
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"torchmem/{restarts}", store)

    def send(self, topic: str, text: str) -> None:
        self._store.set(f"{self._rank.number}/{topic}", text)

    def gather(self, topic: str) -> list[str] | None:
        """Each rank's message, or ``None`` if one has not come within the timeout."""
        keys = [f"{number}/{topic}" for number in range(self._rank.world_size)]
        deadline = time.monotonic() + self._timeout
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_INTERVAL)
        return [self._store.get(key).decode() for key in keys]
