"""What ``profile_graph`` returns, and how it prints."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx

from pytest_torchmem.measurement import Measurement
from pytest_torchmem.text.tables import note_lines, shorten, table
from pytest_torchmem.text.units import BYTES, FLOPS

_ROWS_IN_STR = 20
_FLOP_COLUMNS = {
    "flops_forward": "forward",
    "flops_backward": "backward",
    "flops_elementwise": "elementwise",
}
_MEMORY_COLUMNS = ("output", "temporary", "parameters", "backward", "incremental", "accumulated")


@dataclass(frozen=True)
class GraphNode:
    """One node's figures, in bytes and FLOPs. docs/graph.md defines each."""

    name: str
    kind: str
    module: str
    filename: str | None
    lineno: int | None
    accumulated: int
    incremental: int
    output: int
    temporary: int
    parameters: int
    backward: int
    flops_forward: int
    flops_backward: int
    flops_elementwise: int
    communication: int | None


@dataclass(frozen=True, repr=False)
class GraphProfile:
    """A model's figures, node by node. ``measurement`` has its totals and layers."""

    nodes: tuple[GraphNode, ...]
    graph_module: fx.GraphModule
    measurement: Measurement

    @property
    def flops_forward(self) -> int:
        return sum(node.flops_forward for node in self.nodes)

    @property
    def flops_backward(self) -> int:
        return sum(node.flops_backward for node in self.nodes)

    @property
    def flops_elementwise(self) -> int:
        return sum(node.flops_elementwise for node in self.nodes)

    def __repr__(self) -> str:
        name, forward = self.measurement.name, FLOPS.format(self.flops_forward)
        return f"<GraphProfile {name!r}: {len(self.nodes)} nodes, {forward} forward>"

    def __str__(self) -> str:
        notes = note_lines(self.measurement.notes)
        parts = _flop_lines(self.nodes, self.measurement), _memory_lines(self.nodes), notes
        return "\n\n".join(map("\n".join, parts))


def _flop_lines(nodes: Sequence[GraphNode], measurement: Measurement) -> list[str]:
    sends = measurement.communication is not None
    columns = _FLOP_COLUMNS | ({"communication": "sent"} if sends else {})
    shown = _largest(nodes, lambda node: sum(getattr(node, name) or 0 for name in columns))
    rows = []
    for node in shown:
        kind, module = node.kind.removeprefix("call_"), shorten(node.module, 18 if sends else 28)
        rows.append([shorten(node.name, 16), kind, module, *_cells([node], columns)])
    rows.append(["total", "", "", *_cells(nodes, columns)])
    headers = [measurement.name, "kind", "module", *columns.values()]
    return table(rows, "<<<" + ">" * len(columns), headers) + _left_out(nodes, shown)


def _memory_lines(nodes: Sequence[GraphNode]) -> list[str]:
    shown = _largest(nodes, lambda node: max(node.incremental, node.temporary, node.backward))
    rows = [[shorten(node.name, 16), *_cells([node], _MEMORY_COLUMNS)] for node in shown]
    return table(rows, "<>>>>>>", ["memory", *_MEMORY_COLUMNS]) + _left_out(nodes, shown)


def _largest(nodes: Sequence[GraphNode], size: Callable[[GraphNode], int]) -> list[GraphNode]:
    """The nodes that are worth a row, in the order of the graph."""
    if len(nodes) <= _ROWS_IN_STR:
        return list(nodes)
    largest = set(sorted(filter(size, nodes), key=size, reverse=True)[:_ROWS_IN_STR])
    return [node for node in nodes if node in largest]


def _cells(nodes: Sequence[GraphNode], columns: Iterable[str]) -> Iterator[str]:
    """Each column's sum over these nodes."""
    for name in columns:
        amount = sum(getattr(node, name) or 0 for node in nodes)
        yield (FLOPS if name in _FLOP_COLUMNS else BYTES).format(amount) if amount else "-"


def _left_out(nodes: Sequence[GraphNode], shown: Sequence[GraphNode]) -> list[str]:
    count = len(nodes) - len(shown)
    return [f"and {count:,} smaller ones in .nodes"] if count else []
