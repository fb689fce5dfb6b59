"""Under torchrun, fails a test on all ranks if its figures fail on any.

Otherwise ``-x`` or a rerun would send one rank another way than the rest, who would then wait for
it in their next collective.
"""

import os
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING

import pytest

from pytest_torchmem.multiprocess.ranks import Rank
from pytest_torchmem.plugin.detection import uses_torchmem

if TYPE_CHECKING:
    from pytest_torchmem.multiprocess.rank_store import RankStore

TIMEOUT = 60.0
_END = "the end"


def store_address() -> tuple[str, int] | None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


class TorchrunPlugin:
    """Exchanges failures after each test. If that breaks down, a rank still fails on its own."""

    def __init__(self, rank: Rank, address: tuple[str, int], *, measure_all: bool) -> None:
        self._rank, self._address, self._measure_all = rank, address, measure_all
        self._store: RankStore | None = None
        self._in_step = True
        self._attempts: Counter[str] = Counter()
        self._topic: str | None = None
        """Of the running test, until this rank has sent its message."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._measure_all or uses_torchmem(item):
            self._attempts[item.nodeid] += 1
            self._topic = f"{self._attempts[item.nodeid]}/{item.nodeid}"
        yield

    def exchange(self, failure: str) -> list[str]:
        """Sends this rank's failure, or an empty string, and returns those of the others."""
        topic = self._send(failure)
        messages = self._gather(topic) if topic else []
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
            self._topic = _END
            self.exchange("")

    def _send(self, text: str) -> str | None:
        topic, self._topic = self._topic, None
        if topic is not None:
            with suppress(RuntimeError):
                if self._store is None:
                    from pytest_torchmem.multiprocess.rank_store import RankStore

                    self._store = RankStore(self._rank, self._address, TIMEOUT)
                self._store.send(topic, text)
                return topic
        return None

    def _gather(self, topic: str) -> list[str]:
        messages = None
        with suppress(RuntimeError):
            messages = self._store.gather(topic) if self._store and self._in_step else None
        # Ranks that run different tests would otherwise wait at every one.
        self._in_step = messages is not None
        return messages or []
