"""The memory figures of one device."""

from collections.abc import Callable, Iterable, Mapping

from pytest_torchmem.analysis.advice.kept_events import OlderTensor
from pytest_torchmem.analysis.attribution import Attribution, Cause
from pytest_torchmem.analysis.memory.live_set import Allocation, LiveSet
from pytest_torchmem.analysis.memory.timeline import TimelineLiveSet
from pytest_torchmem.analysis.origins import Origin
from pytest_torchmem.analysis.steps import DeviceStep
from pytest_torchmem.events import STATE_ROLES, AllocatorState, Holder, Role, SourceLine, Storage

# Several, since the fullest moment shrinks when some of its tensors turn out to be state.
_ACTIVATION_CANDIDATES = 8


class DeviceMemory:
    """Follows one device's allocations and frees, and sorts them into a `LiveSet` per figure."""

    def __init__(self, phase: Callable[[], str] | None, *, counts_all: bool = False) -> None:
        """Given a way to read the ``phase`` of the step, it keeps a timeline."""
        self._phase, self._counts_all = phase, counts_all
        self._live: dict[int, Allocation] = {}
        self._held: dict[Holder, list[Allocation]] = {}
        self.net_allocated = 0
        """All that was allocated, less all that was seen to be freed."""
        self._overhead = 0
        self._reserved: int | None = None
        self.begin_step()

    def begin_step(self) -> None:
        """From here on, all that is alive counts as older than the block."""
        self._timeline = TimelineLiveSet(self._phase) if self._phase else None
        self._toward_peak = self._timeline or LiveSet()  # All that counts toward the peak.
        self._state = {role: LiveSet() for role in STATE_ROLES}
        self._new_non_state = LiveSet(_ACTIVATION_CANDIDATES)  # Made in this step, and not state.
        self._workspace = 0
        self._saw_backward = False
        self._freed_older = Attribution()
        self._net_at_start = self.net_allocated
        for allocation in self._live.values():
            allocation.is_new = False
            if allocation.holders or self._counts_all:
                self._toward_peak.add(allocation)
            if allocation.role is not None:
                self._state[allocation.role].add(allocation)
        for live_set in (self._toward_peak, *self._state.values()):
            live_set.mark()
        self._peak_with_workspace = self._toward_peak.size + self._overhead
        self._most_reserved = self._reserved
        self._communication: int | None = None
        self._untracked_reads: dict[int, int] = {}

    def set_allocator(self, state: AllocatorState) -> None:
        self._overhead, self._reserved = state.overhead, state.reserved
        self._most_reserved = max(self._most_reserved or 0, state.reserved)
        self._update_peak_with_workspace()

    def send(self, size: int) -> None:
        self._communication = (self._communication or 0) + size

    def read(self, address: int, size: int) -> None:
        if not self._counts_all and self._live.get(address) not in self._toward_peak:
            self._untracked_reads[address] = max(size, self._untracked_reads.get(address, 0))

    def allocate(self, address: int, size: int, origin: Origin, *, is_workspace: bool) -> None:
        # If the address was in use, a thread that we cannot see has freed it.
        self.free(address)
        allocation = Allocation(size, origin, is_new=True, is_workspace=is_workspace)
        self._live[address] = allocation
        self.net_allocated += size
        if is_workspace:
            self._workspace += size
        else:
            self._new_non_state.add(allocation)
            self._toward_peak.add(allocation)
            self._toward_peak.mark()
        self._update_peak_with_workspace()

    def free(self, address: int) -> int:
        """Returns the size of the allocation, or 0 for one that is not known."""
        allocation = self._live.pop(address, None)
        if allocation is None:
            return 0
        self.net_allocated -= allocation.size
        if allocation.is_workspace:
            self._workspace -= allocation.size
        self._toward_peak.remove(allocation)
        live_set = self._new_non_state if allocation.role is None else self._state[allocation.role]
        live_set.remove(allocation)
        if not allocation.is_new:
            self._freed_older.add(Cause(allocation.origin, allocation.owners), -allocation.size, -1)
        allocation.holders, allocation.role = (), None
        return allocation.size

    def expire(self, storage: Storage) -> None:
        # If we saw the allocation we will see its free, and this storage may be just an alias.
        if storage.address in self._live and self._live[storage.address].origin is None:
            self.free(storage.address)

    def hold(self, holdings: Mapping[Holder, list[Storage]]) -> None:
        touched: dict[Allocation, None] = {}
        for holder, storages in holdings.items():
            for allocation in self._held.pop(holder, ()):
                if allocation.holders:
                    allocation.holders = tuple(h for h in allocation.holders if h != holder)
                    touched[allocation] = None
            self._held[holder] = list(dict.fromkeys(map(self._allocation_of, storages)))
            for allocation in self._held[holder]:
                allocation.holders += (holder,)
                touched[allocation] = None
        for allocation in touched:
            if not allocation.is_workspace:
                self._update_role(allocation)
        for live_set in self._state.values():
            live_set.mark()

    def backward_starts(self) -> None:
        if not self._saw_backward:
            self._saw_backward = True
            self._new_non_state.forget_candidates()
        self._new_non_state.mark()
        if self._timeline:
            self._timeline.backward_starts()

    def module_returns(self) -> None:
        if not self._saw_backward:
            self._new_non_state.mark()
        if self._timeline:
            self._timeline.module_returns()

    def step_figures(self, flops: Mapping[str, Attribution]) -> DeviceStep:
        """The device's figures since the step began."""
        live_sets = {role.value: live_set for role, live_set in self._state.items()}
        live_sets |= {"activations": self._new_non_state, "peak": self._toward_peak}
        fullest = {name: live_set.fullest() for name, live_set in live_sets.items()}
        fullest["retained"] = self._new_non_state.members()
        attributed = {name: _attribute(live) for name, live in fullest.items() if live is not None}
        totals = {
            "workspace": self._peak_with_workspace - attributed["peak"].total,
            "reserved": self._most_reserved,
            "communication": self._communication,
        }
        timeline = self._timeline.points_by_band() if self._timeline else ()
        untracked = sum(self._untracked_reads.values())
        return DeviceStep({**attributed, **flops}, totals, timeline, untracked)

    def tensor_growth(self) -> Attribution:
        """What this step has allocated and not freed, less what it has freed of older memory."""
        made = _attribute(allocation for allocation in self._live.values() if allocation.is_new)
        return Attribution.sum([made, self._freed_older])

    def recorded_allocations(self) -> dict[int, Allocation]:
        """By address and oldest first, those that were seen to be made and are still alive."""
        return {address: one for address, one in self._live.items() if one.origin is not None}

    def counted(self) -> list[OlderTensor]:
        """What counts toward the peak now."""
        return [
            OlderTensor(address, one.size, _role_of(one), _own_line(one.origin))
            for address, one in self._live.items()
            if one in self._toward_peak
        ]

    @property
    def may_hold_garbage(self) -> bool:
        released = sum(n for cause, n in self._freed_older.amounts.items() if not cause.owners)
        # State can be garbage too: a model or an optimizer that the step made and dropped.
        return self._new_non_state.size + released > 0 or self.net_allocated > self._net_at_start

    def _update_peak_with_workspace(self) -> None:
        allocated = self._toward_peak.size + self._workspace + self._overhead
        self._peak_with_workspace = max(self._peak_with_workspace, allocated)

    def _allocation_of(self, storage: Storage) -> Allocation:
        self._untracked_reads.pop(storage.address, None)
        if storage.address not in self._live:
            self._live[storage.address] = Allocation(storage.size, None, is_new=False)
        return self._live[storage.address]

    def _update_role(self, allocation: Allocation) -> None:
        held_as = {holder.role for holder in allocation.holders}
        role = next((role for role in STATE_ROLES if role in held_as), None)
        if allocation.holders and allocation not in self._toward_peak:
            # Older than the step, so it has been there since the start.
            self._toward_peak.backdate(allocation)
            self._peak_with_workspace += allocation.size
        if role is not allocation.role:
            if allocation.role is None:
                # Roles are learnt late. It was state from the start, and so never an activation.
                self._new_non_state.retract(allocation)
            else:
                self._state[allocation.role].remove(allocation)
            if role is None:
                if allocation.is_new:
                    self._new_non_state.add(allocation)
            elif allocation.is_new or allocation.owners:
                self._state[role].add(allocation)
            else:
                self._state[role].backdate(allocation)
            allocation.role = role
        if role is not None:
            allocation.owners = tuple(h for h in allocation.holders if h.role is role)


def _role_of(allocation: Allocation) -> Role | None:
    return allocation.role or (Role.TRACKED if allocation.holders else None)


def _own_line(origin: Origin | None) -> SourceLine | None:
    return (origin.caller or origin.line) if origin else None


def _attribute(allocations: Iterable[Allocation]) -> Attribution:
    attribution = Attribution()
    for allocation in allocations:
        attribution.add(Cause(allocation.origin, allocation.owners), allocation.size)
    return attribution
