"""Charges each stretch of time, each allocation and each FLOP to one operator in one layer."""

from collections import defaultdict
from functools import reduce

from pytest_torchmem import events
from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.attribution import Cause
from pytest_torchmem.analysis.origins import CallPath, Origin
from pytest_torchmem.events import Allocate, BackwardNode, End, Enter, Leave, Operator, Timestamp
from pytest_torchmem.profilers.layers import rows
from pytest_torchmem.profilers.layers.rows import OFFSETS, CostTree, ProfileRow, no_amounts, summed


class LayerCosts:
    """Listens to an analysis. Nothing is charged twice, so the rows always add up."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, analysis.listener = analysis, self._on_event
        self._costs: dict[CallPath, CostTree] = defaultdict(CostTree)
        path = analysis.position.path
        self._stack = [(path, self._costs[path])]
        self._time = self._flops = 0
        self._used_device = False

    def _on_event(self, event: events.Event) -> None:
        if type(event) is Timestamp:
            if not event.is_overhead:
                self._charge(rows.CPU_TIME, event.nanoseconds - self._time)
            self._time = event.nanoseconds
            return
        position = self._analysis.position
        if type(event) is Operator or type(event) is BackwardNode:
            path = position.origin().path if position.in_node else position.path
            outer_path, outer = self._stack[-1]
            cost = (outer if path is outer_path else self._costs[path]).operators[event.name]
            cost.calls += 1
            self._stack.append((path, cost))
        elif type(event) is Enter and event.scope is events.Scope.MODULE:
            self._stack.append((position.path, self._costs[position.path]))
        elif type(event) is Allocate:
            on_device = event.device != "cpu"
            self._used_device |= on_device
            self._charge(rows.DEVICE_MEMORY if on_device else rows.CPU_MEMORY, event.size)
        elif type(event) is events.KernelTime:
            self._used_device = True
            self._charge(rows.DEVICE_TIME, event.nanoseconds)
        if (flops := self._analysis.flops.total) != self._flops:
            self._charge(rows.FLOPS, flops - self._flops)
            self._flops = flops
        if type(event) is End or (type(event) is Leave and event.scope is events.Scope.MODULE):
            self._stack.pop()

    def rows(self, chosen: set[str] | None) -> tuple[dict[str, ProfileRow], ProfileRow, ProfileRow]:
        """A row for each chosen layer, one for all that is outside them, and the total."""
        tree, calls = self._analysis.tree_of_passed_in(), self._analysis.calls
        names = {n: name for n, name in tree.names.items() if chosen is None or name in chosen}
        own: dict[int | None, list[CostTree]] = defaultdict(list)
        totals: dict[int, list[int]] = defaultdict(no_amounts)
        for path, cost in self._costs.items():
            cause = Cause(Origin(path, None, ""))
            innermost = tree.innermost(cause)
            own[innermost if innermost in names else None].append(cost)
            for layer in tree.charged(cause):
                totals[layer] = summed(totals[layer], cost.with_operators())
        layers = {
            name: self._row(own[n], totals[n], calls.get(n, 0), tree.layers[n].class_name)
            for n, name in names.items()
        }
        return layers, self._row(own[None]), self._row(list(self._costs.values()))

    def _charge(self, kind: int, amount: int) -> None:
        self._stack[-1][1].own[OFFSETS[self._analysis.flops.phase] + kind] += amount

    def _row(
        self,
        parts: list[CostTree],
        total: list[int] | None = None,
        calls: int = 0,
        class_name: str | None = None,
    ) -> ProfileRow:
        own = reduce(summed, map(CostTree.with_operators, parts), no_amounts())
        return ProfileRow(parts, own, total or own, self._used_device, calls, class_name)
