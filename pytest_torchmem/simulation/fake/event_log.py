"""The events of a run on fake tensors."""

from collections.abc import Iterable

import torch

from pytest_torchmem.events import BackwardNode, End, Event, SourceLine
from pytest_torchmem.torch_compat.autograd import RunningNode, running_node


class EventLog:
    """Collects events, and adds the starts and ends of backward nodes, as the profiler would."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._nodes: list[RunningNode] = []
        self._running_line: SourceLine | None = None
        self._pinned_line: SourceLine | None = None

    def emit(self, *events: Event) -> None:
        """With no events, it only catches up with the backward node that is running."""
        node = running_node()
        # Only a node that starts a backward pass of its own has other nodes inside it.
        while self._nodes and self._nodes[-1] != node:
            if node and node.backward_pass > self._nodes[-1].backward_pass:
                break
            self._nodes.pop()
            self.events.append(End())
        if node and node not in self._nodes:
            self._nodes.append(node)
            self.events.append(BackwardNode(node.name, node.sequence))
        for event in events:
            if type(event) is SourceLine:
                self._running_line = event
            if type(event) is not SourceLine or self._pinned_line is None:
                self.events.append(event)

    def pin(self, line: SourceLine | None) -> None:
        """Reports this line in place of the one that is running, until it is given ``None``."""
        self._pinned_line = line
        if line := line or self._running_line:
            self.events.append(line)

    def log_all_nodes_of(self, outputs: Iterable[torch.Tensor]) -> None:
        """A node that runs no operator would go unseen, yet a user's rule may give it FLOPs."""
        seen = set()
        waiting = [output.grad_fn for output in outputs]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen:
                seen.add(node)
                if node.next_functions:
                    node.register_prehook(lambda gradients: self.emit())
                waiting += (earlier for earlier, _ in node.next_functions)
