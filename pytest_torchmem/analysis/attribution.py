"""A figure, split by the cause of each part."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchmem.analysis.origins import Origin
from pytest_torchmem.events import Holder


class Cause(NamedTuple):
    """Where some bytes or FLOPs came from and, for state such as weights, who holds them."""

    origin: Origin | None
    owners: tuple[Holder, ...] = ()

    @property
    def owning_layers(self) -> list[int]:
        return [holder.layer for holder in self.owners if holder.layer is not None]


@dataclass
class Attribution:
    """For each cause: its bytes or FLOPs, and the number of tensors or operators behind them."""

    amounts: Counter[Cause] = field(default_factory=Counter)
    counts: Counter[Cause] = field(default_factory=Counter)

    @classmethod
    def sum(cls, parts: Iterable["Attribution"]) -> "Attribution":
        whole = cls()
        for part in parts:
            whole.amounts.update(part.amounts)
            whole.counts.update(part.counts)
        return whole

    @property
    def total(self) -> int:
        return self.amounts.total()

    def add(self, cause: Cause, amount: int, count: int = 1) -> None:
        self.amounts[cause] += amount
        self.counts[cause] += count
