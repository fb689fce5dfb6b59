"""One step on one device, as advice sees it: when each tensor was made, read and freed.

A time is the number of an event in the step.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from operator import attrgetter
from typing import NamedTuple

from pytest_torchmem.events import LayerSeen, Operator, Role, SourceLine

BEFORE_THE_STEP = -1


class Phase(Enum):
    FORWARD = auto()
    """All that is in neither of the others."""
    BACKWARD = auto()
    OPTIMIZER = auto()


class InnerCall(NamedTuple):
    """An operator at any depth."""

    event: Operator
    start: int


@dataclass(eq=False, slots=True)
class OperatorRun:
    """An outermost operator, with all that runs inside it."""

    name: str
    start: int
    end: int
    phase: Phase
    line: SourceLine | None
    own_line: SourceLine | None
    """The user's, if ``line`` is a library's."""
    module: "ModuleRun | None"
    function: "OperatorRun | None" = None
    """The ``autograd.Function`` whose forward runs it."""
    adds_to_graph: bool = False
    flops: int = 0
    inner: list[InnerCall] = field(default_factory=list)
    inputs: list["TensorSpan"] = field(default_factory=list)
    outputs: list["TensorSpan"] = field(default_factory=list)
    """All that it allocates but workspace."""
    results: list["TensorSpan"] | None = None
    """A cache for `results_of`, since a recurrent layer has thousands of outputs."""
    nodes: list["NodeRun"] = field(default_factory=list)
    """Its own backward nodes, if they ran."""

    @property
    def runs_math_attention(self) -> bool:
        return any(call.event.name == "aten::_safe_softmax" for call in self.inner)


@dataclass(eq=False, slots=True)
class NodeRun:
    """A node of the backward pass."""

    name: str
    start: int
    end: int
    forward: OperatorRun | None
    freed: list["TensorSpan"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class ModuleRun:
    """A call of a module outside backward passes."""

    layer: int
    start: int
    end: int
    caller: "ModuleRun | None"
    own_line: SourceLine | None
    modes: Mapping[str, str]
    """Those of the outermost call around it."""
    callees: list["ModuleRun"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class OptimizerRun:
    start: int
    end: int
    own_line: SourceLine | None
    name: str = ""


@dataclass(eq=False, slots=True)
class TensorSpan:
    """The lifetime of an allocation that counts toward the peak."""

    size: int
    birth: int
    own_line: SourceLine | None
    maker: OperatorRun | None = None
    death: float = inf
    freed_by: NodeRun | None = None
    role: Role | None = None
    readers: list[OperatorRun] = field(default_factory=list)
    """Outside backward passes, whose reads are not recorded."""
    is_read_in_parts: bool = False

    def is_read_in(self, start: float, end: float) -> bool:
        index = bisect_left(self.readers, start, key=attrgetter("start"))
        return index < len(self.readers) and self.readers[index].start <= end

    @property
    def is_from_forward(self) -> bool:
        """Made by this step's forward pass, and no part of the model's state."""
        return self.role is None and self.maker is not None and self.maker.phase is Phase.FORWARD


@dataclass
class StepLifetimes:
    """Each list is in the order of starting."""

    device: str
    names: Mapping[int, str]
    layers: Mapping[int, LayerSeen]
    tensors: list[TensorSpan] = field(default_factory=list)
    """Those that are made in the step."""
    older: list[TensorSpan] = field(default_factory=list)
    operators: list[OperatorRun] = field(default_factory=list)
    modules: list[ModuleRun] = field(default_factory=list)
    nodes: list[NodeRun] = field(default_factory=list)
    optimizers: list[OptimizerRun] = field(default_factory=list)
    positions: list[tuple[int, SourceLine | ModuleRun]] = field(default_factory=list)
    """Each line of the forward phase, and each module as it starts and as it ends."""
    unseen_reads: list[int] = field(default_factory=list)
    """When kernels ran that may have read anything."""
    knows_reads: bool = False
    was_cut_short: bool = False
    """What would have come later, such as a backward pass, may be missing."""
    end: int = 0

    @property
    def is_on_cpu(self) -> bool:
        return self.device.rpartition(":")[2] == "cpu"

    def born_in(self, start: float, end: float) -> list[TensorSpan]:
        key, tensors = attrgetter("birth"), self.tensors
        return tensors[bisect_left(tensors, start, key=key) : bisect_right(tensors, end, key=key)]

    def operators_in(self, start: float, end: float) -> list[OperatorRun]:
        key, runs = attrgetter("start"), self.operators
        return runs[bisect_left(runs, start, key=key) : bisect_right(runs, end, key=key)]

    def next_node(self, time: float) -> int:
        """When the next backward node starts, or else the step ends."""
        index = bisect_left(self.nodes, time, key=attrgetter("start"))
        return self.nodes[index].start if index < len(self.nodes) else self.end

    def class_of(self, module: ModuleRun) -> str:
        return self.layers[module.layer].class_name
