"""Under torchrun, fails a test on all ranks if its figures fail on any.

Otherwise ``-x`` or a rerun would send one rank another way than the rest, who would then wait for
it in their next collective. The ranks talk through torchrun's key-value store, since a collective
would be mixed up with the tests' own, and would hang if a rank never came.
"""

import os
import time
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import pytest

from pytest_torchmem.multiprocess.ranks import Rank
from pytest_torchmem.plugin.detection import uses_torchmem

_TIMEOUT, _POLL_INTERVAL = 60.0, 0.005  # Seconds.


def has_torchrun_store() -> bool:
    # A pytest that a test has started inherits the variables, but is not one of torchrun's ranks.
    uses_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return uses_store and "PYTEST_CURRENT_TEST" not in os.environ


class TorchrunPlugin:
    """Exchanges failures after each test. If that breaks down, a rank still fails on its own."""

    def __init__(self, rank: Rank, *, measure_all: bool) -> None:
        self._rank, self._measure_all = rank, measure_all
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store: Any = None
        self._in_step = True
        self._attempts: Counter[str] = Counter()
        self._topic: str | None = None
        """Names the running test in the store's keys, until this rank has sent its message."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._measure_all or uses_torchmem(item):
            self._attempts[item.nodeid] += 1
            self._topic = f"{self._attempts[item.nodeid]}/{item.nodeid}"
        yield

    def exchange(self, failure: str) -> list[str]:
        """Sends this rank's failure, or an empty string, and returns those of the others."""
        topic = self._send(failure)
        messages = self._gather(topic) if topic and self._in_step else []
        return [
            f"{Rank(number, self._rank.world_size)} failed this test:\n\n{text}"
            for number, text in enumerate(messages)
            if text and number != self._rank.number
        ]

    # First, since a fixture's teardown may wait for the other ranks.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        """The test was skipped or raised, so there is no result to wait for."""
        self._send("")

    def pytest_unconfigure(self) -> None:
        """torchrun kills all ranks once one has failed, even those still writing baselines."""
        if self._store is not None:
            self._topic = "the end"
            self.exchange("")

    def _send(self, text: str) -> str | None:
        topic, self._topic = self._topic, None
        if topic is not None:
            with suppress(RuntimeError):
                if self._store is None:
                    self._store = self._connect()
                self._store.set(f"{self._rank.number}/{topic}", text)
                return topic
        return None

    def _connect(self) -> object:
        import torch

        dist: Any = torch.distributed
        store = dist.TCPStore(*self._address, is_master=False, timeout=timedelta(seconds=_TIMEOUT))
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"torchmem/{restarts}", store)

    def _gather(self, topic: str) -> list[str]:
        """Each rank's message, or none at all if one has not come within the timeout."""
        keys = [f"{number}/{topic}" for number in range(self._rank.world_size)]
        deadline = time.monotonic() + _TIMEOUT
        with suppress(RuntimeError):
            while not (ready := self._store.check(keys)) and time.monotonic() <= deadline:
                time.sleep(_POLL_INTERVAL)
            if ready:
                return [self._store.get(key).decode() for key in keys]
        # Ranks that run different tests would otherwise wait at every one.
        self._in_step = False
        return []
