"""Adds up FLOPs over nested operators, counting each piece of work once, and only if it ran."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchmem.analysis.attribution import Attribution, Cause
from pytest_torchmem.analysis.flops.registry import BUILT_IN, FAMILY, PRIMAL, USER_RULES, is_heavy
from pytest_torchmem.analysis.origins import Origin, ProgramPosition, SequenceMap
from pytest_torchmem.events import Arguments, BackwardNode, Enter, Flops, Operator, Scope
from pytest_torchmem.figures import FLOP_PARTS

_FORWARD, _BACKWARD, _OPTIMIZER = FLOP_PARTS


@dataclass(eq=False)
class _BackwardCharge:
    """The backward FLOPs that a user's rule gave, counted when a node made under it runs."""

    flops: int
    device: str
    origin: Origin
    counted_in_pass: int = -1


class _OperatorFlops(NamedTuple):
    operator: str
    flops: int
    device: str


class _Context(NamedTuple):
    """How work is counted inside a scope. It is ``muted`` under a user's rule or the compiler."""

    phase: str = _FORWARD
    muted: bool = False
    charge: _BackwardCharge | None = None


@dataclass(slots=True)
class _RunningOperator:
    """An operator that has a rule, or that ought to have one."""

    event: Operator
    allocations_before: int
    has_rule: bool
    in_counted_operator: bool
    aborted: bool = False
    has_formula: bool = False
    flops_inside: list[_OperatorFlops] = field(default_factory=list)
    uncounted_inside: list[str] = field(default_factory=list)
    tangents_from: int | None = None
    """Where in ``flops_inside`` its own work ends and that of forward-mode AD begins."""


class FlopCounter:
    """Applies the FLOP rules to operators, and attributes the results by phase and device."""

    def __init__(self, position: ProgramPosition) -> None:
        self._position = position
        self._contexts = [_Context()]
        self._stack: list[_RunningOperator | _Context | None] = []
        self._open: list[_RunningOperator] = []
        self._backward_charges: SequenceMap[_BackwardCharge | None] = SequenceMap()
        self.allocations = 0
        """How many there have been. An operator that adds none may not have run."""
        self._backward_passes = 0
        self._function_sequence = -1
        self.uncounted: set[str] = set()
        self.ran_older_graph = False
        self.total = 0
        self.begin_step()

    def begin_step(self) -> None:
        self.by_device: dict[str, dict[str, Attribution]] = defaultdict(
            lambda: defaultdict(Attribution)
        )

    @property
    def phase(self) -> str:
        """The figure that work would now be charged to."""
        return self._contexts[-1].phase

    def figures(self, device: str) -> dict[str, Attribution]:
        parts = {part: Attribution.sum([self.by_device[device][part]]) for part in FLOP_PARTS}
        return parts | {"flops": Attribution.sum(parts.values())}

    def abort(self) -> None:
        if self._open:
            self._open[-1].aborted = True

    def enter(self, event: Enter) -> None:
        context = self._contexts[-1]
        if event.call is not None:
            context = self._apply_user_rule(*event.call)
        elif event.scope is Scope.BACKWARD:
            self._backward_passes += context.phase != _BACKWARD
            context = context._replace(phase=_BACKWARD)
        elif event.scope is Scope.RECOMPUTATION:
            # It may be set off by a node whose own work a rule has replaced.
            context = _Context(_BACKWARD)
        elif event.scope in (Scope.COMPILER, Scope.FLOP_RULE):
            context = context._replace(muted=True)
        elif event.scope is Scope.OPTIMIZER:
            context = context._replace(phase=_OPTIMIZER)
        elif context.phase == _OPTIMIZER and event.scope in (Scope.MODULE, Scope.CLOSURE):
            context = context._replace(phase=_FORWARD)
        self._contexts.append(context)

    def leave(self) -> None:
        self._contexts.pop()

    def add(self, event: Flops) -> None:
        # Autocast and tensor subclasses pass a call on, and both are recorded.
        is_repeat = sum(one.event.name == event.operator for one in self._open) > 1
        if self._contexts[-1].muted or is_repeat:
            return
        if event.flops is None:
            self.uncounted.add(event.operator)
            return
        origin = self._position.origin()._replace(operator=event.operator)
        self._charge(self.phase, event.device, origin, event.flops)
        if self._open:
            self._open[-1].flops_inside.append(_OperatorFlops(event.operator, 0, event.device))
        # It stands for all that runs inside the operator.
        if self._open and self._open[-1].event.name == event.operator:
            self._open[-1].has_formula = True

    def start_node(self, event: BackwardNode) -> None:
        muted = self._contexts[-1].muted
        charge = self._backward_charges.at(event.sequence)
        if charge is not None and not muted and charge.counted_in_pass != self._backward_passes:
            charge.counted_in_pass = self._backward_passes
            self._charge(_BACKWARD, charge.device, charge.origin, charge.flops)
        self._push(_Context(_BACKWARD, muted or charge is not None))

    def start_operator(self, event: Operator) -> None:
        name = event.name
        # The profiler shows an autograd.Function as an operator with no namespace.
        if "::" not in name:
            self._function_sequence = event.sequence
        elif name == PRIMAL and self._stack:
            around = self._stack[-1]
            if isinstance(around, _RunningOperator) and around.tangents_from is None:
                around.tangents_from = len(around.flops_inside)
        if event.arguments is not None and name in USER_RULES:
            self._push(self._apply_user_rule(name, event.arguments))
        elif self._contexts[-1].muted or not (name in BUILT_IN or is_heavy(name)):
            self._stack.append(None)
        else:
            outer = self._open[-1] if self._open else None
            in_counted_operator = outer is not None and (
                outer.has_rule or outer.has_formula or outer.in_counted_operator
            )
            operator = _RunningOperator(
                event, self.allocations, name in BUILT_IN, in_counted_operator
            )
            self._open.append(operator)
            self._stack.append(operator)
        self._backward_charges.record(event.sequence, self._contexts[-1].charge)

    def end(self) -> None:
        entry = self._stack.pop()
        if isinstance(entry, _RunningOperator):
            self._count(self._open.pop())
        elif entry is not None:
            self._contexts.pop()

    def _push(self, context: _Context) -> None:
        self._contexts.append(context)
        self._stack.append(context)

    def _apply_user_rule(self, key: Hashable, arguments: Arguments) -> _Context:
        context = self._contexts[-1]
        if context.muted:
            return context
        rule = USER_RULES[key]
        forward, backward = rule.apply(arguments)
        origin = self._position.origin()._replace(operator=rule.target)
        self._charge(context.phase, arguments.device, origin, forward)
        if self._open:
            self._open[-1].flops_inside.append(_OperatorFlops(rule.target, 0, arguments.device))
        charge = None if backward is None else _BackwardCharge(backward, arguments.device, origin)
        if rule.has_node:
            self._backward_charges.record(self._function_sequence, charge)
        return _Context(context.phase, True, charge)

    def _count(self, operator: _RunningOperator) -> None:
        name = operator.event.name
        costs, uncounted = operator.flops_inside, operator.uncounted_inside
        if operator.has_rule:
            costs, uncounted = self._apply_built_in(operator)
        elif operator.has_formula:
            costs, uncounted = costs[:1], []
        elif not costs and (uncounted or not name.startswith("aten::") or self._ran(operator)):
            uncounted = [name]
        if not operator.in_counted_operator:
            for cost in costs:
                self._charge(self._contexts[-1].phase, cost.device, None, cost.flops)
            # An operator around this one still needs to know that something in it was counted.
            costs = [cost._replace(flops=0) for cost in costs[:1]]
        if self._open:
            self._open[-1].flops_inside += costs
            self._open[-1].uncounted_inside += uncounted
        else:
            self.uncounted.update(uncounted)

    def _apply_built_in(self, operator: _RunningOperator) -> tuple[list[_OperatorFlops], list[str]]:
        """Returns what was counted, and the names of the operators that could not be."""
        name, arguments = operator.event.name, operator.event.arguments or Arguments(())
        inside = operator.flops_inside[: operator.tangents_from]
        tangents = sum(cost.flops for cost in operator.flops_inside[len(inside) :])
        if arguments.sparse:
            return [], [name]
        # Autocast, vmap and tensor subclasses pass a call on, and the inner one is what runs.
        if any(cost.operator == name for cost in inside):
            flops = sum(cost.flops for cost in inside)
        elif not self._ran(operator):
            flops = 0
        else:
            try:
                flops = BUILT_IN[name](*arguments.positional)
            except (TypeError, ValueError, IndexError):
                # The shapes do not tell, as with nested tensors. The products inside might.
                if not inside:
                    return [], [name]
                flops = sum(cost.flops for cost in operator.flops_inside)
                return [_OperatorFlops(name, flops, arguments.device)], operator.uncounted_inside
            # Operators of the same family inside are either pieces of this one, of which we see
            # only this thread's, or a batch under vmap. So the larger count is the right one.
            same_family = [cost for cost in inside if FAMILY.get(cost.operator) is FAMILY[name]]
            flops = max(flops, sum(cost.flops for cost in same_family))
        return [_OperatorFlops(name, flops + tangents, arguments.device)], []

    def _ran(self, operator: _RunningOperator) -> bool:
        """Checkpointing breaks operators off or replays their results; either is still recorded."""
        arguments = operator.event.arguments
        if self.allocations > operator.allocations_before:
            return True
        return arguments is not None and not arguments.needs_output and not operator.aborted

    def _charge(self, phase: str, device: str, origin: Origin | None, flops: int) -> None:
        if flops:
            self.total += flops
            self.ran_older_graph |= self._position.in_older_node
            attribution = self.by_device["cpu" if device == "meta" else device][phase]
            attribution.add(Cause(origin or self._position.origin()), flops)
