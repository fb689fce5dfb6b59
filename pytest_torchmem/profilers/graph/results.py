"""What ``profile_graph`` returns, and how it prints."""

from collections.abc import Callable, Mapping, Sequence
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
        forward = FLOPS.format(self.flops_forward)
        return (
            f"<GraphProfile {self.measurement.name!r}: {len(self.nodes)} nodes, {forward} forward>"
        )

    def __str__(self) -> str:
        parts = [_flop_lines(self.nodes, self.measurement), _memory_lines(self.nodes)]
        parts += [note_lines(self.measurement.notes)]
        return "\n\n".join(map("\n".join, parts))


def _flop_lines(nodes: Sequence[GraphNode], measurement: Measurement) -> list[str]:
    columns = _FLOP_COLUMNS | (
        {} if measurement.communication is None else {"communication": "sent"}
    )
    shown = _largest(nodes, lambda node: sum(getattr(node, name) or 0 for name in columns))
    rows = [
        [
            shorten(node.name, 16),
            node.kind.removeprefix("call_"),
            shorten(node.module, 28 if measurement.communication is None else 18),
            *_cells({name: getattr(node, name) for name in columns}),
        ]
        for node in shown
    ]
    totals = {name: sum(getattr(node, name) or 0 for node in nodes) for name in columns}
    rows.append(["total", "", "", *_cells(totals)])
    headers = [measurement.name, "kind", "module", *columns.values()]
    return table(rows, "<<<" + ">" * len(columns), headers) + _left_out(nodes, shown)


def _memory_lines(nodes: Sequence[GraphNode]) -> list[str]:
    shown = _largest(nodes, lambda node: max(node.incremental, node.temporary, node.backward))
    rows = [
        [shorten(node.name, 16), *_cells({name: getattr(node, name) for name in _MEMORY_COLUMNS})]
        for node in shown
    ]
    return table(rows, "<>>>>>>", ["memory", *_MEMORY_COLUMNS]) + _left_out(nodes, shown)


def _largest(nodes: Sequence[GraphNode], size: Callable[[GraphNode], int]) -> list[GraphNode]:
    """In the order of the graph."""
    if len(nodes) <= _ROWS_IN_STR:
        return list(nodes)
    largest = set(sorted(filter(size, nodes), key=size, reverse=True)[:_ROWS_IN_STR])
    return [node for node in nodes if node in largest]


def _cells(figures: Mapping[str, int | None]) -> list[str]:
    units = {name: FLOPS if name in _FLOP_COLUMNS else BYTES for name in figures}
    return [units[name].format(amount) if amount else "-" for name, amount in figures.items()]


def _left_out(nodes: Sequence[GraphNode], shown: Sequence[GraphNode]) -> list[str]:
    count = len(nodes) - len(shown)
    return [f"and {count:,} smaller ones in .nodes"] if count else []
