"""Works out which variables hold each tensor, from the lines that ran and their source.

A recording shows when a tensor was freed, but not when Python dropped one that autograd had saved.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

from pytest_torchmem.analysis.advice.lifetimes import ModuleRun, StepLifetimes, TensorSpan
from pytest_torchmem.analysis.advice.saved_tensors import is_only_for_backward
from pytest_torchmem.analysis.advice.statements import Statement, Statements
from pytest_torchmem.events import SourceLine
from pytest_torchmem.source_files import is_installed


@dataclass(eq=False)
class CallFrame:
    """A running function or, with no statement, a module."""

    statement: Statement | None
    since: int
    """When the statement began."""
    variables: dict[str, list["Reference"]] = field(default_factory=dict)
    returned: dict[TensorSpan, int] = field(default_factory=dict)
    """What the statement's calls have returned, and when."""
    result: list[TensorSpan] = field(default_factory=list)
    """What it returns. The line of a ``with`` around the ``return`` still runs after that."""
    finished: list[tuple[int, Statement]] = field(default_factory=list)
    """Each statement so far, after the time of its end."""
    needs: dict[str, list[int]] = field(default_factory=dict)
    """By variable, the ends of the statements that have needed it."""


@dataclass(eq=False)
class Reference:
    """A variable, attribute or container holds a tensor."""

    tensor: TensorSpan
    name: str
    statement: Statement
    frame: CallFrame
    start: int
    end: float = inf


class Variables:
    """Follows assignments and returns. In doubt, a tensor is held until its last read."""

    def __init__(self, step: StepLifetimes) -> None:
        self._step, self._statements = step, Statements()
        self._frames: list[CallFrame] = []
        self._met: set[TensorSpan] = set()
        self._in_library_objects: set[TensorSpan] = set()
        self.references: dict[TensorSpan, list[Reference]] = defaultdict(list)
        for time, position in step.positions:
            if not isinstance(position, ModuleRun):
                self._move_to(position, time)
            elif time == position.start:
                self._frames.append(CallFrame(None, time))
            else:
                while self._pop(time).statement:
                    pass
        for frame in reversed(self._frames):
            self._finish(frame, step.end)

    def dropped_at(self, tensor: TensorSpan) -> float:
        """When it would be freed if autograd did not hold it."""
        if tensor.maker is None:
            return tensor.death
        last = (tensor.readers or [tensor.maker])[-1]
        time, module = last.end, last.module
        # A module's caller holds its arguments.
        while module and module.start > tensor.birth:
            time, module = module.end, module.caller
        references = self.references.get(tensor, ())
        return min(tensor.death, max([time, *(reference.end for reference in references)]))

    def _move_to(self, line: SourceLine, time: int) -> None:
        statement, frames = self._statements.at(line), self._frames
        module = None
        for depth in reversed(range(len(frames))):
            running = frames[depth].statement
            if running is None:
                module = depth if module is None else module
            elif module is not None:
                # As a forward returns, the line that called its module is reported again.
                if running == statement:
                    self._pop_to(module, time)
                    return
                break
            elif running.function == statement.function:
                self._pop_to(depth, time)
                if running != statement:
                    self._go_on(frames[depth], statement, time)
                return
        frames.append(CallFrame(statement, time))

    def _pop_to(self, depth: int, time: int) -> None:
        while len(self._frames) > depth + 1:
            self._pop(time)

    def _pop(self, time: int) -> CallFrame:
        frame = self._frames.pop()
        returned = frame.returned
        if frame.statement:
            self._go_on(frame, None, time)
            returned = dict.fromkeys(frame.result, time)
        for name in list(frame.variables):
            _unbind(frame, name, time)
        if self._frames:
            self._frames[-1].returned |= returned
        return frame

    def _go_on(self, frame: CallFrame, following: Statement | None, time: int) -> None:
        """To the frame's next statement or, without one, to its end."""
        assert frame.statement
        self._finish(frame, time)
        skipped = () if frame.result else self._statements.skipped(frame.statement, following)
        frame.since = time
        for statement in skipped:
            frame.statement = statement
            self._finish(frame, time)
        frame.statement = following or frame.statement

    def _finish(self, frame: CallFrame, time: int) -> None:
        """Ends the frame's statement."""
        if not (statement := frame.statement):
            return
        frame.finished.append((time, statement))
        for name in statement.needs - {statement.stores_in}:
            frame.needs.setdefault(name, []).append(time)
        value = self._value(frame, statement, time)
        frame.returned = {}
        for name in statement.assigns:
            _unbind(frame, name, time)
            frame.variables[name] = [self._refer(one, name, frame, time) for one in value]
        if statement.stores_in or not statement.has_source:
            for tensor in value:
                reference = self._refer(tensor, statement.stores_in, frame, time)
                if not statement.has_source and tensor.readers:
                    reference.end = time
            if statement.stores_in and is_installed(statement.line.filename):
                self._in_library_objects.update(value)
        if statement.returns:
            frame.result = value

    def _refer(self, tensor: TensorSpan, name: str, frame: CallFrame, time: int) -> Reference:
        assert frame.statement
        self.references[tensor].append(Reference(tensor, name, frame.statement, frame, time))
        return self.references[tensor][-1]

    def _value(self, frame: CallFrame, statement: Statement, time: int) -> list[TensorSpan]:
        value: dict[TensorSpan, None] = {}
        for tensor in self._step.born_in(frame.since, time):
            if tensor.death > time and tensor.is_from_forward:
                if self._is_result(tensor, frame, time):
                    value[tensor] = None
                self._met.add(tensor)
        for name in statement.uses:
            held = [one.tensor for one in frame.variables.get(name, ()) if one.tensor.death > time]
            is_consumed = any(tensor.is_read_in(frame.since, time) for tensor in held)
            for tensor in held:
                is_spent = bool(tensor.readers) and tensor.readers[-1].start <= time
                is_spent &= tensor not in self._in_library_objects
                if is_consumed:
                    # As in `x = relu_(x)`.
                    is_kept = name in statement.assigns and not is_spent
                else:
                    is_kept = name in statement.needs or not is_spent
                if is_kept or name in statement.passes_on:
                    value[tensor] = None
        return list(value)

    def _is_result(self, tensor: TensorSpan, frame: CallFrame, time: int) -> bool:
        readers = tensor.readers
        last_read = readers[-1].start if readers else -1
        # A library's object, such as a cache of keys and values, usually comes with the output.
        if last_read > time or tensor in self._in_library_objects:
            return True
        if tensor in frame.returned:
            return last_read < frame.returned[tensor]
        return not (readers or tensor in self._met or is_only_for_backward(tensor))


def _unbind(frame: CallFrame, name: str, time: int) -> None:
    for reference in frame.variables.pop(name, ()):
        reference.end = time
