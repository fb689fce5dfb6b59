"""The state of the autograd engine."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def saved_tensor_hooks_active() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def latest_sequence() -> int:
    """The sequence number of the last node that autograd made."""
    return int(_C._autograd._get_sequence_nr()) - 1


class RunningNode(NamedTuple):
    """The node of the autograd graph that the engine is executing."""

    backward_pass: int
    name: str
    sequence: int


def running_node() -> RunningNode | None:
    node = _C._current_autograd_node()
    if node is None:
        return None
    # AccumulateGrad nodes belong to no operator, and have the largest possible number.
    sequence = node._sequence_nr()
    return RunningNode(_C._current_graph_task_id(), node.name(), -1 if sequence >> 63 else sequence)


def nodes_since(tensors: Iterable[torch.Tensor], first: int) -> Iterator[tuple[int, Any]]:
    """The nodes behind these tensors whose sequence numbers are ``first`` or more, with those."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None:
            sequence = node._sequence_nr()
            if first <= sequence < 1 << 63 and sequence not in seen:
                seen.add(sequence)
                yield sequence, node
                waiting += [before for before, _ in node.next_functions]


def saved_tensors_behind(tensor: torch.Tensor, seen: set[object]) -> list[torch.Tensor]:
    """What the nodes behind it, but for those ``seen``, have saved for the backward pass.

    It unpacks nothing, since that may run a checkpoint again. torch 2.9 has no way to do so.
    """
    found = []
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            for name in dir(type(node)):
                # A node that has run has let go of its tensors, and may raise when asked.
                with suppress(RuntimeError):
                    saved = getattr(node, name) if name.startswith("_raw_saved_") else ()
                    each = saved if type(saved) is tuple else [saved]
                    found += [getattr(one, "data", None) for one in each]
    return [one for one in found if isinstance(one, torch.Tensor)]
