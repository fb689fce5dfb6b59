"""Notices an autograd graph that grows from step to step. Its nodes are no tensors."""

import gc
import linecache
import os
import weakref
from collections.abc import Callable, Iterator
from types import FrameType

import torch

from pytest_torchmem import notes
from pytest_torchmem.events import SourceLine
from pytest_torchmem.notes import Note
from pytest_torchmem.recording.tracing.frame_locals import first_argument
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.torch_compat.autograd import latest_sequence, nodes_since
from pytest_torchmem.torch_compat.modes import without_torch_function

_KEY = "torchmem"


class _Token:
    """Held by the nodes of one backward pass, so it lives as long as any of them does."""


class GraphWatch:
    """Nodes take no weak references, so each gets a token in its ``metadata``."""

    def __init__(self) -> None:
        self._start = self._start_of_step = latest_sequence() + 1
        self._tokens: weakref.WeakSet[_Token] = weakref.WeakSet()
        self._by_step: list[weakref.WeakSet[_Token]] = []

    def on_backward(self, frame: FrameType) -> None:
        self._tokens.add(token := _Token())
        with without_torch_function():
            for _, node in nodes_since(tensors_in(first_argument(frame)), self._start_of_step):
                node.metadata[_KEY] = token

    def end_step(self) -> None:
        # Once an earlier graph has died, there is nothing more to learn.
        if all(self._by_step[:1]):
            self._by_step.append(self._tokens)
        self._tokens, self._start_of_step = weakref.WeakSet(), latest_sequence() + 1

    def notes(self, line_of_node: Callable[[int], SourceLine | None]) -> Iterator[Note]:
        if len(self._by_step) < 2 or not all(self._by_step):
            return
        gc.collect()
        if all(self._by_step):
            with without_torch_function():
                sequence = self._newest_holder()
            line = None if sequence is None else line_of_node(sequence)
            yield notes.GROWING_GRAPH.format(holder=_result_of(line) if line else "some tensor")

    def _newest_holder(self) -> int | None:
        """The sequence number of the newest tensor that keeps the first step's graph alive."""
        first = self._by_step[0]
        holders = []
        for tensor in gc.get_objects():
            if issubclass(type(tensor), torch.Tensor):
                nodes = list(nodes_since([tensor], self._start))
                if any(node.metadata.get(_KEY) in first for _, node in nodes):
                    holders.append(nodes[0][0])
        return max(holders, default=None)


def _result_of(line: SourceLine) -> str:
    place = f"{os.path.basename(line.filename)}:{line.lineno}"
    text = linecache.getline(line.filename, line.lineno).strip()
    return f"the result of {place}  `{text}`" if text else f"the result of {place}"
