"""Divides a run's figures among the nodes of its graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import fx

from pytest_torchmem import events
from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.flops.registry import USER_RULES
from pytest_torchmem.analysis.origins import SequenceMap
from pytest_torchmem.events import Event, Scope, SourceLine
from pytest_torchmem.profilers.graph.interpreter import module_stack
from pytest_torchmem.profilers.graph.recorder import GraphRecorder, NodeSpan
from pytest_torchmem.profilers.graph.results import GraphNode


class _EventContext(NamedTuple):
    """Where the run is at one event."""

    node: int
    """The node that is running or, in the backward pass, being differentiated."""
    layer: int | None
    line: SourceLine | None
    under_rule: bool
    """Whether a user's FLOP rule has replaced the work here."""


def figures_by_node(run: GraphRecorder, spans: Sequence[NodeSpan]) -> list[GraphNode]:
    starts = {span.start: index for index, span in enumerate(spans) if span.start is not None}
    contexts = list(_contexts_of(run.log.events, starts))
    columns = _flops(run.log.events, starts) | _memory(run, contexts) | _operators(run, contexts)
    sent = Counter[int]()
    for event, (index, *_) in zip(run.log.events, contexts, strict=True):
        if type(event) is events.BytesSent:
            sent[index] += event.size
    at_first_operator = {contexts[op.end].node: contexts[op.end] for op in reversed(run.operators)}
    nodes, accumulated = [], 0
    for index, (node, _, output) in enumerate(spans):
        context = at_first_operator.get(index)
        filename, lineno = (context and context.line) or (None, None)
        module = _module_of(node, run.layer_names.get(context.layer) if context else None)
        figures: dict[str, Any] = {name: column[index] for name, column in columns.items()}
        accumulated += figures["incremental"]
        figures.update(output=output, accumulated=accumulated, communication=sent.get(index))
        nodes.append(GraphNode(node.name, node.op, module, filename, lineno, **figures))
    return nodes


def _module_of(node: fx.Node, running: str | None) -> str:
    if node.op == "call_module":
        return str(node.target)
    if node.op == "get_attr":
        return str(node.target).rpartition(".")[0]
    if modules := module_stack(node):
        return list(modules.values())[-1]
    return running or ""


def _contexts_of(recorded: Sequence[Event], starts: Mapping[int, int]) -> Iterator[_EventContext]:
    node, line = 0, None
    forward_nodes: SequenceMap[int] = SequenceMap()
    layers: list[int | None] = [None]
    rules = [False]  # For each open scope, operator and backward node.
    for position, event in enumerate(recorded):
        node = starts.get(position, node)
        match event:
            case SourceLine():
                line = event
            case events.Operator(name=name, sequence=sequence):
                forward_nodes.record(sequence, node)
                rules.append(rules[-1] or name in USER_RULES)
            case events.BackwardNode(sequence=sequence):
                node = node if (forward := forward_nodes.at(sequence)) is None else forward
                rules.append(rules[-1])
            case events.End():
                rules.pop()
            case events.Enter(scope=scope, layer=layer):
                layers.append(layers[-1] if layer is None else layer)
                rules.append(rules[-1] or scope is Scope.FLOP_RULE)
            case events.Leave():
                layers.pop()
                rules.pop()
        yield _EventContext(node, layers[-1], line, rules[-1])


def _flops(recorded: Sequence[Event], starts: Mapping[int, int]) -> dict[str, Counter[int]]:
    """The analysis splits FLOPs by line, so it is told that each node is a line."""
    relabelled: list[Event] = [SourceLine("", 0)]
    for position, event in enumerate(recorded):
        if position in starts:
            relabelled.append(SourceLine("", starts[position]))
        if type(event) is not SourceLine:
            relabelled.append(event)
    analysis = Analysis(flops=True, keeps=0)
    analysis.feed(relabelled)
    sources = analysis.measurement("nodes", analysis.step_figures()).sources
    columns: dict[str, Counter[int]] = {"flops_forward": Counter(), "flops_backward": Counter()}
    for figure, column in columns.items():
        for source in sources[figure]:
            column[source.lineno or 0] += source.amount
    return columns


def _memory(run: GraphRecorder, contexts: Sequence[_EventContext]) -> dict[str, Counter[int]]:
    incremental, backward = Counter[int](), Counter[int]()
    live: dict[int, tuple[int, int]] = {}
    in_backward = False
    # For each node: when each block that it both allocated and freed came and went.
    changes: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for position, (event, context) in enumerate(zip(run.log.events, contexts, strict=True)):
        if run.forward_end is not None and position >= run.forward_end:
            # The gradients that start the pass come before its first node, and belong to none.
            in_backward |= type(event) is events.BackwardNode
            if type(event) is events.Allocate and in_backward:
                backward[context.node] += event.size
        elif type(event) is events.Allocate:
            live[event.address] = position, event.size
            incremental[context.node] += event.size
        elif type(event) is events.Free and event.address in live:
            made, size = live.pop(event.address)
            incremental[context.node] -= size
            if contexts[made].node == context.node:
                changes[context.node] += [(made, size), (position, -size)]
    peaks = {node: max(accumulate(n for _, n in sorted(steps))) for node, steps in changes.items()}
    return {"incremental": incremental, "temporary": Counter(peaks), "backward": backward}


def _operators(run: GraphRecorder, contexts: Sequence[_EventContext]) -> dict[str, Counter[int]]:
    """A parameter counts for the first node that reads it."""
    elementwise, parameters = Counter[int](), Counter[int]()
    unread = set(run.weights)
    for record in run.operators:
        node, _, _, under_rule = contexts[record.end]
        elementwise[node] += 0 if under_rule else record.elementwise_flops
        parameters[node] += sum(storage.size for storage in unread.intersection(record.reads))
        unread.difference_update(record.reads)
    return {"flops_elementwise": elementwise, "parameters": parameters}
