"""Reads a step's events into lifetimes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytest_torchmem import events, notes
from pytest_torchmem.analysis.advice.kept_events import RecordedStep
from pytest_torchmem.analysis.advice.lifetimes import (
    BEFORE_THE_STEP,
    InnerCall,
    ModuleRun,
    NodeRun,
    OperatorRun,
    OptimizerRun,
    Phase,
    StepLifetimes,
    TensorSpan,
)
from pytest_torchmem.analysis.flops.registry import BUILT_IN
from pytest_torchmem.analysis.origins import SequenceMap
from pytest_torchmem.events import COPY_OR_VIEW, Role, Scope, SourceLine
from pytest_torchmem.source_files import is_installed

_COMPILED = ("Torch-Compiled Region", "CompiledFunction")
_CUT_SHORT = (notes.EXCEPTION.code, notes.PARTLY_ATTRIBUTED.code, notes.TRACER_REPLACED.code)
_PHASES = {
    Scope.BACKWARD: Phase.BACKWARD,
    Scope.RECOMPUTATION: Phase.BACKWARD,
    Scope.OPTIMIZER: Phase.OPTIMIZER,
}


class LifetimeReader:
    """Fills in ``step``. A program's step may begin inside a scope, so an end may have no start."""

    def __init__(self, step: StepLifetimes) -> None:
        self._step, self._time = step, 0
        self._live: dict[int, TensorSpan] = {}
        self._line: SourceLine | None = None
        self._own_line: SourceLine | None = None
        self._scopes: list[tuple[Phase, ModuleRun | OptimizerRun | None]] = []
        self._module: ModuleRun | None = None
        # What each End will end, and what was running before it: operator, Function and node.
        self._stack: list[tuple[OperatorRun | NodeRun | None, Any, Any, Any]] = []
        self._operator: OperatorRun | None = None
        self._function: OperatorRun | None = None
        self._node: NodeRun | None = None
        self._counted_depth: int | None = None
        self._by_sequence: SequenceMap[OperatorRun] = SequenceMap()
        self._numbered: tuple[int, OperatorRun] | None = None
        self._next_inputs: list[TensorSpan] = []
        self._last_read = BEFORE_THE_STEP
        self._is_compiled = False

    def read(self, recorded: RecordedStep) -> None:
        step = self._step
        for address, size, role, line in recorded.older.get(step.device, ()):
            self._live[address] = TensorSpan(size, BEFORE_THE_STEP, line, role=role)
        step.older += self._live.values()
        handlers: dict[type, Callable[[Any], None]] = {
            events.Allocate: self._allocate,
            events.UnseenAllocate: self._allocate,
            events.Free: self._free,
            events.StorageDied: self._expire,
            events.Holdings: self._hold,
            events.Read: self._read,
            events.Operator: self._start_operator,
            events.BackwardNode: self._start_node,
            events.End: self._end,
            events.Enter: self._enter,
            events.Leave: self._leave,
            events.SourceLine: self._move_to,
            events.OutermostCall: self._set_modes,
            events.SetupFact: self._name_optimizer,
            notes.Note: self._note,
        }
        for self._time, event in enumerate(recorded.events()):
            if self._next_inputs and type(event) not in (events.Read, events.Operator):
                # The recorder leaves out an operator that only works in place.
                self._new_operator("")
            if handler := handlers.get(type(event)):
                handler(event)
        step.end = self._time = self._time + 1
        while self._scopes:
            self._leave(None)
        step.knows_reads = recorded.has_shapes and not self._is_compiled

    @property
    def _phase(self) -> Phase:
        phase = self._scopes[-1][0] if self._scopes else Phase.FORWARD
        return Phase.BACKWARD if self._node and phase is Phase.FORWARD else phase

    # Memory

    def _allocate(self, event: events.Allocate | events.UnseenAllocate) -> None:
        if event.device == self._step.device:
            self._free(event)
            maker = self._operator if type(event) is events.Allocate else None
            tensor = TensorSpan(event.size, self._time, self._own_line or self._line, maker)
            self._live[event.address] = tensor
            self._step.tensors.append(tensor)
            if maker:
                maker.outputs.append(tensor)

    def _free(self, at: events.Free | events.Allocate | events.UnseenAllocate) -> None:
        if at.device == self._step.device and (tensor := self._live.pop(at.address, None)):
            tensor.death = self._time
            if self._phase is Phase.BACKWARD and self._step.nodes:
                tensor.freed_by = self._node or self._step.nodes[-1]
                tensor.freed_by.freed.append(tensor)

    def _expire(self, event: events.StorageDied) -> None:
        tensor = self._live.get(event.storage.address)
        if tensor and tensor.birth == BEFORE_THE_STEP:
            self._free(events.Free(event.storage.device, event.storage.address))

    def _hold(self, event: events.Holdings) -> None:
        for holder, storages in event.storages.items():
            for storage in storages:
                if storage.device != self._step.device:
                    continue
                if not (tensor := self._live.get(storage.address)):
                    tensor = TensorSpan(storage.size, BEFORE_THE_STEP, None)
                    self._live[storage.address] = tensor
                    self._step.older.append(tensor)
                if tensor.role in (None, Role.TRACKED):
                    tensor.role = holder.role

    def _read(self, event: events.Read) -> None:
        self._last_read = self._time
        tensor = self._live.get(event.address) if event.device == self._step.device else None
        if tensor and self._phase is not Phase.BACKWARD:
            tensor.is_read_in_parts |= 0 < event.size < tensor.size
            if self._operator is None:
                self._next_inputs.append(tensor)
            elif tensor.maker is not self._operator:
                _add_input(self._operator, tensor)

    # Operators

    def _new_operator(self, name: str) -> OperatorRun:
        place = self._line, self._own_line or self._line, self._module, self._function
        run = OperatorRun(name, self._time, self._time, self._phase, *place)
        self._step.operators.append(run)
        for tensor in self._next_inputs:
            _add_input(run, tensor)
        self._next_inputs.clear()
        return run

    def _start_operator(self, event: events.Operator) -> None:
        run = self._operator or self._new_operator(event.name)
        started = None if self._operator else run
        self._stack.append((started, self._operator, self._function, self._node))
        self._is_compiled |= event.name.startswith(_COMPILED)
        if "::" in event.name:
            self._operator = run
        elif started and event.sequence >= 0:
            self._function = run
        run.inner.append(InnerCall(event, self._time))
        if event.arguments and event.name in BUILT_IN and self._counted_depth is None:
            with suppress(TypeError, ValueError, IndexError):
                run.flops += BUILT_IN[event.name](*event.arguments.positional)
                self._counted_depth = len(self._stack)
        if event.sequence >= 0:
            # An operator reports the number of the next node, whether or not it makes that.
            if self._numbered and event.sequence > self._numbered[0]:
                self._numbered[1].adds_to_graph = True
            self._numbered = event.sequence, run
            self._by_sequence.record(event.sequence, run)

    def _start_node(self, event: events.BackwardNode) -> None:
        forward = self._by_sequence.at(event.sequence)
        node = NodeRun(event.name, self._time, self._time, forward)
        if forward:
            forward.nodes.append(node)
            forward.adds_to_graph = True
        self._step.nodes.append(node)
        self._stack.append((node, self._operator, self._function, self._node))
        self._operator, self._function, self._node = None, None, node

    def _end(self, event: events.End) -> None:
        if not self._stack:
            return
        if self._counted_depth == len(self._stack):
            self._counted_depth = None
        ended, self._operator, self._function, self._node = self._stack.pop()
        if ended:
            ended.end = self._time
        if not isinstance(ended, OperatorRun):
            return
        if ended.name in COPY_OR_VIEW and not ended.outputs:
            for tensor in ended.inputs:
                tensor.readers.pop()
            ended.inputs.clear()
        elif (
            "::" not in ended.name
            and ended.phase is Phase.FORWARD
            and self._last_read < ended.start
        ):
            self._step.unseen_reads.append(self._time)

    # Python

    def _enter(self, event: events.Enter) -> None:
        phase, time = _PHASES.get(event.scope, self._phase), self._time
        if phase is Phase.OPTIMIZER and event.scope in (Scope.MODULE, Scope.CLOSURE):
            phase = Phase.FORWARD
        run: ModuleRun | OptimizerRun | None = None
        if event.layer is not None and phase is Phase.FORWARD:
            caller = self._module
            modes = caller.modes if caller else {}
            run = self._module = ModuleRun(event.layer, time, time, caller, self._own_line, modes)
            if caller:
                caller.callees.append(run)
            self._step.modules.append(run)
            self._step.positions.append((time, run))
        elif event.scope is Scope.OPTIMIZER:
            run = OptimizerRun(time, time, self._own_line or self._line)
            self._step.optimizers.append(run)
        self._scopes.append((phase, run))

    def _leave(self, event: events.Leave | None) -> None:
        if self._scopes and (run := self._scopes.pop()[1]):
            run.end = self._time
            if isinstance(run, ModuleRun):
                self._module = run.caller
                self._step.positions.append((self._time, run))

    def _move_to(self, line: SourceLine) -> None:
        self._line = line
        if not is_installed(line.filename):
            self._own_line = line
        if self._phase is Phase.FORWARD:
            self._step.positions.append((self._time, line))

    def _set_modes(self, event: events.OutermostCall) -> None:
        if self._module:
            self._module.modes = dict(event.modes)

    def _name_optimizer(self, fact: events.SetupFact) -> None:
        if fact.key == "optimizer" and self._step.optimizers:
            self._step.optimizers[-1].name = fact.value.partition("(")[0]

    def _note(self, note: notes.Note) -> None:
        self._is_compiled |= note.code == notes.INDUCTOR.code
        self._step.was_cut_short |= note.code in _CUT_SHORT


def _add_input(run: OperatorRun, tensor: TensorSpan) -> None:
    if not tensor.readers or tensor.readers[-1] is not run:
        run.inputs.append(tensor)
        tensor.readers.append(run)
