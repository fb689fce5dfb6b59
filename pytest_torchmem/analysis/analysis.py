"""Turns a recorder's events into figures, one chunk at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pytest_torchmem import events, notes
from pytest_torchmem.analysis.advice.kept_events import MOST_EVENTS, KeptEvents, drop_rule_arguments
from pytest_torchmem.analysis.attribution import Attribution
from pytest_torchmem.analysis.flops.counter import FlopCounter
from pytest_torchmem.analysis.imports import without_imports
from pytest_torchmem.analysis.layer_tree import LayerTree
from pytest_torchmem.analysis.measurement_builder import MeasurementBuilder
from pytest_torchmem.analysis.memory.device_memory import DeviceMemory
from pytest_torchmem.analysis.memory.workspace import find_workspace
from pytest_torchmem.analysis.origins import Origin, ProgramPosition
from pytest_torchmem.analysis.setup import WATCHED_OPERATORS, SetupFacts
from pytest_torchmem.analysis.steps import Step
from pytest_torchmem.events import Event, Scope
from pytest_torchmem.measurement import Measurement
from pytest_torchmem.notes import Note

_REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"


class Analysis:
    """Passes each event to the FLOP counter or to its device's memory."""

    def __init__(
        self,
        *,
        flops: bool,
        timeline: bool = False,
        counts_all: bool = False,
        keeps: int = MOST_EVENTS,
    ) -> None:
        """With ``counts_all``, a step's peak has all that is alive, tracked or not.

        It ``keeps`` up to so many events of a step, for advice.
        """
        self._kept, self._has_rule_calls = KeptEvents(keeps, has_shapes=flops), False
        self.listener: Callable[[Event], None] | None = None
        """Gets each event after the analysis has handled it, except allocations of workspace."""
        self.position = ProgramPosition()
        self._outside_layers = self.position.path
        self.flops = FlopCounter(self.position)
        phase = (lambda: self.flops.phase) if timeline else None
        new_memory = partial(DeviceMemory, phase, counts_all=counts_all)
        self.memories: dict[str, DeviceMemory] = defaultdict(new_memory, cpu=new_memory())
        self._counts_flops = flops
        self._layers: dict[int, events.LayerSeen] = {}
        self._passed_in: list[int] = []
        self.calls: Counter[int] = Counter()
        self._call_sites: dict[int, events.SourceLine | None] = {}
        self._depth: Counter[Scope] = Counter()
        self._notes: dict[Note, None] = {}
        self._depends_on: dict[str, str] = {}
        self._setup = SetupFacts()
        self._returning: set[tuple[str, int]] | None = None
        """The storages that a directly called ``forward`` returns, until its locals are freed."""
        self._in_untraced_backward = False
        self._growth: events.ProcessGrowth | None = None
        self._handlers: dict[type, Callable[[Any], object]] = {
            events.Free: self._free,
            events.UnseenAllocate: self._allocate_unseen,
            events.AllocatorState: lambda state: self.memories[state.device].set_allocator(state),
            events.BytesSent: lambda sent: self.memories[sent.device].send(sent.size),
            events.Read: lambda read: self.memories[read.device].read(read.address, read.size),
            events.DependsOn: lambda event: self._depends_on.update(event.facts),
            events.Flops: self.flops.add,
            events.StorageDied: lambda e: self.memories[e.storage.device].expire(e.storage),
            events.Holdings: self._update_holdings,
            events.LayerSeen: lambda seen: self._layers.update({seen.layer: seen}),
            events.LayerPassedIn: lambda passed_in: self._passed_in.append(passed_in.layer),
            events.Operator: self._start_operator,
            events.BackwardNode: self._start_node,
            events.End: self._end,
            events.Abort: lambda abort: self.flops.abort(),
            events.Enter: self._enter,
            events.Leave: self._leave,
            events.SourceLine: self.position.move_to,
            events.OutermostCall: self._setup.add_call,
            events.GradientMode: self._setup.add_gradient_mode,
            events.SetupFact: self._setup.add,
            events.ProcessGrowth: lambda growth: setattr(self, "_growth", growth),
            # profile_lines gives no advice, and kept events would add to the memory that it reads.
            events.LineSample: lambda sample: self._kept.keep_none(),
            events.StepEnd: self._kept.keep_until,
            Note: self._notes.setdefault,
        }

    def feed(self, chunk: Sequence[Event]) -> None:
        chunk = list(without_imports(chunk))
        workspace, listener, handlers = find_workspace(chunk), self.listener, self._handlers
        self._kept.begin_chunk(chunk, workspace)
        for index, event in enumerate(chunk):
            if self._returning is not None:
                self._await_return(event)
            if type(event) is events.Allocate:
                memory, origin = self.memories[event.device], self.position.origin()
                memory.allocate(event.address, event.size, origin, is_workspace=index in workspace)
                self.flops.allocations += 1
            elif handler := handlers.get(type(event)):
                handler(event)
            if listener and index not in workspace:
                listener(event)
        self._kept.end_chunk()
        if self._has_rule_calls:
            self._has_rule_calls = False
            drop_rule_arguments(chunk)

    def end_warmup(self) -> None:
        self._notes.clear()
        self._setup.clear()
        self.flops.uncounted.clear()
        self.flops.ran_older_graph = False

    def begin_step(self) -> None:
        for memory in self.memories.values():
            memory.begin_step()
        self._kept.begin_step({name: memory.counted() for name, memory in self.memories.items()})
        self.flops.begin_step()
        self._setup.begin_step()
        self.calls = Counter()

    def step_figures(self) -> Step:
        """The figures since the step began."""
        if self._returning is not None:
            self._await_return(None)
        devices = {}
        for name in dict.fromkeys([*self.memories, *self.flops.by_device]):
            flops = self.flops.figures(name) if self._counts_flops else {}
            devices[name] = self.memories[name].step_figures(flops)
        return Step(devices, self.calls, self._growth, dict.fromkeys(devices, self._kept.step()))

    def tensor_growth(self) -> dict[str, Attribution]:
        return {name: memory.tensor_growth() for name, memory in self.memories.items()}

    @property
    def uncounted(self) -> tuple[str, ...]:
        return tuple(sorted(self.flops.uncounted)) if self._counts_flops else ()

    def all_notes(self) -> tuple[Note, ...]:
        found = list(self._notes)
        if self.flops.ran_older_graph:
            found.append(notes.BACKWARD_ONLY)
        if self.uncounted:
            found.append(notes.UNCOUNTED_FLOPS.format(operators=", ".join(self.uncounted)))
        return tuple(found)

    def tree_of_passed_in(self) -> LayerTree:
        """Only the modules that the user passed in, whatever else ran."""
        return LayerTree(self._layers, self._passed_in, (), {"weights": Attribution()})

    def measurement(self, name: str, step: Step) -> Measurement:
        return self.builder(step).build(name, self.uncounted, self.all_notes())

    def builder(self, step: Step) -> MeasurementBuilder:
        devices = step.devices.values()
        state = {
            role.value: Attribution.sum(device.attributed[role.value] for device in devices)
            for role in events.STATE_ROLES
        }
        tree = LayerTree(self._layers, self._passed_in, step.calls, state)
        setup = self._setup.named(tree.names, tree.roots)
        return MeasurementBuilder(step, tree, self._call_sites, dict(self._depends_on), setup)

    def _allocate_unseen(self, event: events.UnseenAllocate) -> None:
        origin = Origin(self._outside_layers, event.line, event.operator)
        self.memories[event.device].allocate(event.address, event.size, origin, is_workspace=False)

    def _free(self, event: events.Free) -> None:
        freed = self.memories[event.device].free(event.address)
        if freed and self._depth[Scope.GARBAGE_COLLECTION]:
            self._notes[notes.GARBAGE_COLLECTED] = None

    def _update_holdings(self, event: events.Holdings) -> None:
        for device in [*self.memories, *sorted(event.devices - self.memories.keys())]:
            here = {
                holder: [storage for storage in held if storage.device == device]
                for holder, held in event.storages.items()
            }
            self.memories[device].hold(here)

    def _start_operator(self, event: events.Operator) -> None:
        self.position.start_operator(event.name, event.sequence)
        self.flops.start_operator(event)
        if not self.position.in_node:
            self._in_untraced_backward = False
            if event.name in WATCHED_OPERATORS and not self._depth[Scope.COMPILER]:
                position = self.position
                self._setup.start_operator(event.name, position.path, position.outermost_operator)

    def _start_node(self, event: events.BackwardNode) -> None:
        # Pipeline schedules call the engine directly; all we see of such a pass is its nodes.
        in_backward = self._depth[Scope.BACKWARD] or self._in_untraced_backward
        if not (in_backward or self._depth[Scope.COMPILER]):
            self._in_untraced_backward = True
            self._backward_starts()
        if event.name == _REENTRANT_CHECKPOINT:
            self._setup.saw_checkpoint()
        self.position.start_node(event.name, event.sequence)
        self.flops.start_node(event)

    def _end(self, event: events.End) -> None:
        self.flops.end()
        self.position.end()

    def _enter(self, event: events.Enter) -> None:
        if event.layer is not None:
            self.position.enter_module(event.layer)
            self._call_sites.setdefault(event.layer, self.position.line)
            if not (self.position.in_node or self._depth[Scope.RECOMPUTATION]):
                self.calls[event.layer] += 1
        elif event.scope is Scope.BACKWARD and not self._depth[Scope.BACKWARD]:
            self._backward_starts()
        if not self._depth[event.scope]:
            self._setup.enter(event.scope)
        self._depth[event.scope] += 1
        self._has_rule_calls |= event.call is not None
        self.flops.enter(event)

    def _leave(self, event: events.Leave) -> None:
        self.flops.leave()
        self._depth[event.scope] -= 1
        if event.scope is Scope.MODULE:
            self.position.leave_module()
            if self._depth[Scope.MODULE]:
                return
            if event.returned is None:
                self._module_returns()
            else:
                self._returning = {(storage.device, storage.address) for storage in event.returned}

    def _await_return(self, event: Event | None) -> None:
        """A ``forward`` that was called directly has returned once its locals are freed."""
        if type(event) is events.Free:
            if (event.device, event.address) not in (self._returning or ()):
                return
        elif type(event) in (events.SourceLine, events.AllocatorState):
            return
        self._returning = None
        self._module_returns()

    def _module_returns(self) -> None:
        for memory in self.memories.values():
            memory.module_returns()

    def _backward_starts(self) -> None:
        for memory in self.memories.values():
            memory.backward_starts()
