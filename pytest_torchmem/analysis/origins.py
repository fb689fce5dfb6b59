"""Where in the program an event happened: which layers, which line, which operator."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from pytest_torchmem.events import SourceLine
from pytest_torchmem.source_files import is_installed

_Value = TypeVar("_Value")


@dataclass(eq=False, slots=True)
class CallPath:
    """A chain of modules that called one another. There is one object for each chain."""

    layer: int | None = None
    caller: "CallPath | None" = None
    callees: dict[int, "CallPath"] = field(default_factory=dict)


class Origin(NamedTuple):
    """Where something was allocated or computed."""

    path: CallPath
    line: SourceLine | None
    operator: str
    caller: SourceLine | None = None
    """If ``line`` is an installed library's: the user's own line that has led to it."""


class SequenceMap(Generic[_Value]):
    """Maps autograd's sequence numbers, which join a backward node to its forward operator.

    Operators report the number that the next node will get, so the last to report one made it.
    Runs of equal values share an entry.
    """

    def __init__(self) -> None:
        self._starts = array("q")
        self._values: list[_Value] = []
        self._latest = -1

    def record(self, sequence: int, value: _Value) -> None:
        if sequence < max(self._latest, 0):
            return
        self._latest = sequence
        if self._starts and self._starts[-1] == sequence:
            self._values[-1] = value
        elif not self._values or self._values[-1] != value:
            self._starts.append(sequence)
            self._values.append(value)

    def at(self, sequence: int) -> _Value | None:
        index = bisect_right(self._starts, sequence)
        return self._values[index - 1] if index else None


class _NodeOrigin(NamedTuple):
    """A running backward node: its forward operator, and where the backward pass was started."""

    name: str
    forward: Origin | None
    path: CallPath
    line: SourceLine | None
    is_older: bool


class ProgramPosition:
    """Follows the running modules, operators and line, to give the `Origin` of the next event."""

    def __init__(self) -> None:
        self.path = CallPath()
        self.line: SourceLine | None = None
        self._own_line: SourceLine | None = None
        self._forward: SequenceMap[Origin] = SequenceMap()
        self._detached: SequenceMap[Origin] = SequenceMap()
        self._origins: dict[Origin, Origin] = {}
        # For each running operator: the name to report, and the backward node that it runs under.
        self._stack: list[tuple[str, _NodeOrigin | None]] = [("", None)]

    @property
    def in_node(self) -> bool:
        return self._stack[-1][1] is not None

    @property
    def in_older_node(self) -> bool:
        """Whether a backward node is running whose forward operator ran before the recording."""
        node = self._stack[-1][1]
        return node is not None and node.is_older

    @property
    def outermost_operator(self) -> str:
        return self._stack[-1][0]

    def tensor_lines(self) -> set[SourceLine]:
        """The lines that have allocated, computed or added to the autograd graph."""
        return {origin.line for origin in self._origins if origin.line is not None}

    def line_of_node(self, sequence: int) -> SourceLine | None:
        """The line that made the autograd node with this sequence number."""
        origin = self._forward.at(sequence)
        return origin.line if origin else None

    def move_to(self, line: SourceLine) -> None:
        self.line = line
        if not is_installed(line.filename):
            self._own_line = line

    def enter_module(self, layer: int) -> None:
        callees = self.path.callees
        self.path = callees.get(layer) or callees.setdefault(layer, CallPath(layer, self.path))

    def leave_module(self) -> None:
        self.path = self.path.caller or self.path

    def start_operator(self, name: str, sequence: int) -> None:
        outermost, node = self._stack[-1]
        # Users know the outermost operator: aten::to, not the aten::empty_strided inside it.
        # Names with no namespace are whole regions, such as a checkpoint or a compiled graph.
        self._stack.append((outermost if "::" in outermost else name, node))
        if sequence >= 0:
            self._forward.record(sequence, self.origin())
            if name == "aten::detach":
                self._detached.record(sequence, self.origin())

    def start_node(self, name: str, sequence: int) -> None:
        # No operator reports TorchScript's node, but it detaches its inputs right after making it.
        if name.endswith("::DifferentiableGraphBackward"):
            forward = self._detached.at(sequence + 1)
        else:
            forward = self._forward.at(sequence)
        node = _NodeOrigin(name, forward, self.path, self.line, forward is None and sequence >= 0)
        self._stack.append(("", node))

    def end(self) -> None:
        self._stack.pop()

    def origin(self) -> Origin:
        path, line = self.path, self.line
        caller = None if line is self._own_line else self._own_line
        operator, node = self._stack[-1]
        if node is not None:
            # Recomputation and hooks bring modules and lines of their own.
            if path is node.path and line == node.line:
                operator = node.name
            if node.forward is not None:
                if line == node.line:
                    line, caller = node.forward.line, node.forward.caller
                path = node.forward.path if path is node.path else path
        origin = Origin(path, line, operator, caller)
        return self._origins.setdefault(origin, origin)
