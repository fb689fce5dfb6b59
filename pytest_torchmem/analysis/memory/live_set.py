"""Sets of live allocations that remember their largest state."""

from collections import deque
from dataclasses import dataclass, field

from pytest_torchmem.analysis.origins import Origin
from pytest_torchmem.events import Holder, Role


@dataclass(eq=False, slots=True)
class Allocation:
    """One allocation, until it is freed."""

    size: int
    origin: Origin | None
    """``None`` if it is older than the recording."""
    is_new: bool
    """Made in the step that is being measured."""
    is_workspace: bool = False
    role: Role | None = None
    holders: tuple[Holder, ...] = ()
    owners: tuple[Holder, ...] = ()
    """The last holders in its role. It stays attributed to them after they drop it."""


@dataclass(slots=True)
class _Candidate:
    """A moment that may turn out to be the fullest."""

    time: int
    size: int
    freed_since: list[Allocation] = field(default_factory=list)


class LiveSet:
    """Allocations that are alive. It can list those of its fullest moment, without copies."""

    def __init__(self, candidates_kept: int = 1) -> None:
        """More than one candidate is needed only if `retract` may shrink the fullest."""
        self.size = 0
        self._since: dict[Allocation, int] = {}
        self._clock = 0
        self._candidates: deque[_Candidate] = deque(maxlen=candidates_kept)

    def __contains__(self, allocation: object) -> bool:
        return allocation in self._since

    def add(self, allocation: Allocation) -> None:
        self._since[allocation] = self._clock
        self.size += allocation.size

    def backdate(self, allocation: Allocation) -> None:
        """Adds an allocation that turns out to have belonged here all along."""
        self._since[allocation] = -1
        self.size += allocation.size
        for candidate in self._candidates:
            candidate.size += allocation.size

    def remove(self, allocation: Allocation) -> None:
        for candidate in self._take_out(allocation):
            candidate.freed_since.append(allocation)

    def retract(self, allocation: Allocation) -> None:
        """Removes an allocation that turns out never to have belonged here."""
        for candidate in self._take_out(allocation):
            candidate.size -= allocation.size

    def mark(self) -> None:
        """Makes this moment a candidate for the fullest."""
        for candidate in self._candidates:
            if candidate.size >= self.size:
                return
        self._candidates.append(_Candidate(self._clock, self.size))
        self._clock += 1

    def forget_candidates(self) -> None:
        self._candidates.clear()

    def members(self) -> list[Allocation]:
        return list(self._since)

    def fullest(self) -> list[Allocation] | None:
        if not self._candidates:
            return None
        candidate = max(self._candidates, key=lambda candidate: candidate.size)
        alive = [allocation for allocation, since in self._since.items() if since <= candidate.time]
        return candidate.freed_since + alive

    def _take_out(self, allocation: Allocation) -> list[_Candidate]:
        since = self._since.pop(allocation, None)
        if since is None:
            return []
        self.size -= allocation.size
        return [candidate for candidate in self._candidates if since <= candidate.time]
