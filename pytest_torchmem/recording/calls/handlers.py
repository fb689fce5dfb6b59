"""Turns the Python calls and lines of a block into events."""

import inspect
from collections.abc import Container, Hashable, Mapping
from functools import partial
from types import CodeType, FrameType
from typing import Any

from torch import nn

from pytest_torchmem import notes
from pytest_torchmem.events import Abort, Emit, Enter, Leave, Scope, SetupFact, SourceLine
from pytest_torchmem.recording.calls import threads
from pytest_torchmem.recording.calls.module_calls import ModuleCalls
from pytest_torchmem.recording.calls.rule_calls import RuleCalls
from pytest_torchmem.recording.calls.setup import optimizer_fact
from pytest_torchmem.recording.calls.tensorless_functions import TensorlessFunctions
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing import frame_locals, frames
from pytest_torchmem.recording.tracing.line_table import working_lines
from pytest_torchmem.recording.tracing.tracer import FunctionHandlers, Handler, OnLine, OnReturn
from pytest_torchmem.recording.tracking import optimizers
from pytest_torchmem.recording.tracking.tracked_tensors import TrackedTensors
from pytest_torchmem.source_files import is_installed
from pytest_torchmem.torch_compat.autograd import in_backward
from pytest_torchmem.torch_compat.traced_functions import TracedFunction


class CallHandlers:
    """Decides what to do when each Python function is called, runs a line or returns."""

    def __init__(
        self,
        emit: Emit,
        poll: OnLine,
        tracked: TrackedTensors,
        user_rules: Container[Hashable],
        lines: bool,
        tensorless: TensorlessFunctions | None,
    ) -> None:
        self._emit, self._poll, self._tracked = emit, poll, tracked
        self._user_rules, self._tensorless = user_rules, tensorless
        self._marks_lines = lines
        self._modules, self._rules = ModuleCalls(tracked, emit), RuleCalls(user_rules, emit)
        self._line: SourceLine | None = None
        self._own_line: SourceLine | None = None  # The last that is not a library's.
        self.lines_run: set[SourceLine] = set()
        self._closure: CodeType | None = None
        self._by_function: dict[TracedFunction, list[Handler]] = {
            TracedFunction.MODULE_CALL: [poll, self._modules.on_call],
            TracedFunction.MODULE_ATTRIBUTE: [self._modules.on_attribute],
            TracedFunction.MODULE_MADE: [self._modules.on_made],
            TracedFunction.WITHOUT_DYNAMO: [self._modules.on_compiled_graph],
            TracedFunction.BACKWARD: [self._on_backward],
            TracedFunction.RECOMPUTATION: [lambda frame: self._enter(Scope.RECOMPUTATION)],
            TracedFunction.COMPILER: [self._on_compiler],
            TracedFunction.INDUCTOR_CODE: [lambda frame: emit(notes.INDUCTOR)],
            TracedFunction.FUNC_TRANSFORM: [self._on_transform],
            TracedFunction.OPERATOR_CALL: [self._rules.on_operator],
            TracedFunction.SWAP_TENSORS: [self._on_swap],
            TracedFunction.RESIZE_STORAGE: [self._on_resize],
            TracedFunction.FSDP1_FORWARD: [lambda frame: emit(notes.FSDP1)],
        }
        self.add(threads.thread_handlers(emit))

    def add(self, handlers: Mapping[TracedFunction, Handler]) -> None:
        """For the handlers that only one kind of recorder needs."""
        for function, handler in handlers.items():
            self._by_function.setdefault(function, []).append(handler)

    def ignore(self, function: TracedFunction) -> None:
        del self._by_function[function]

    def on_running(self, frame: FrameType) -> OnLine | None:
        """For the frames that were already running when the block began."""
        if not frames.is_user_code(frame):
            return None
        if threads.may_start_a_thread(frame):
            self._emit(notes.OTHER_THREADS)
        self._move_to(SourceLine(frame.f_code.co_filename, frame.f_lineno))
        return self._line_handler(frame.f_code)

    def handlers_for(self, frame: FrameType, traced: TracedFunction | None) -> FunctionHandlers:
        if traced is TracedFunction.CHECKPOINT_PACK_HOOK:
            return FunctionHandlers(on_exception=partial(self._emit, Abort()))
        code, is_user_code = frame.f_code, frames.is_user_code(frame)
        handlers: list[Handler] = []
        if traced is not None:
            handlers += self._by_function.get(traced, ())
        elif code.co_name in ("step", "zero_grad"):
            handlers.append(self._on_step if code.co_name == "step" else self._on_zero_grad)
        elif code.co_name == "forward":
            handlers.append(self._modules.on_forward)
        elif is_user_code and code.co_varnames[:1] == ("self",) and _may_compute(code.co_name):
            handlers.append(self._modules.on_method)
        if threads.may_start_a_thread(frame):
            handlers += self._by_function[TracedFunction.THREAD_START]
        if code in self._user_rules:
            handlers.append(self._rules.on_function)
        if is_user_code and self._tensorless and code in self._tensorless:
            return FunctionHandlers([self._on_callback, *handlers])
        if is_user_code:
            return FunctionHandlers([self._on_user_call, *handlers], self._line_handler(code))
        # torch's optimizers run many operators between one line of user code and the next.
        is_optimizer = frames.module_name(frame).startswith("torch.optim.")
        return FunctionHandlers(handlers, self._poll if is_optimizer else None)

    def _enter(self, scope: Scope, *facts: SetupFact) -> OnReturn:
        self._emit(Enter(scope), *facts)
        return lambda value: self._emit(Leave(scope))

    # Lines

    def _move_to(self, line: SourceLine | None) -> None:
        if line != self._line and line is not None:
            self._line = line
            self.lines_run.add(line)
            if not is_installed(line.filename):
                self._own_line = line
            self._emit(line)

    def _line_handler(self, code: CodeType) -> OnLine:
        if not self._marks_lines:
            return self._poll
        lines, poll, move_to = working_lines(code), self._poll, self._move_to

        def on_line(frame: FrameType) -> None:
            if line := lines.get(frame.f_lineno):
                poll(frame)
                move_to(line)

        return on_line

    def _on_user_call(self, frame: FrameType) -> OnReturn:
        callers_line, own_line = self._line, self._own_line
        if self._tensorless and callers_line:
            self._tensorless.count(frame.f_code)
        leave = self._on_callback(frame)

        def on_return(value: object) -> None:
            if leave:
                leave(value)
            if self._own_line is not own_line and own_line is not callers_line:
                # A library has called back, and goes on for the line that called the library.
                self._move_to(own_line)
            # The rest of the caller's line runs without a line event.
            self._move_to(callers_line)

        return on_return

    # Training

    def _on_callback(self, frame: FrameType) -> OnReturn | None:
        """Any function of the user's may be a hook, or an optimizer's closure."""
        if in_backward() and frames.called_by_autograd(frame):
            # It may update its parameter and drop the gradient before the pass ends.
            self._tracked.update_gradients_of(frame_locals.read_locals(frame).values())
        return self._enter(Scope.CLOSURE) if frame.f_code is self._closure else None

    def _on_backward(self, frame: FrameType) -> OnReturn:
        leave = self._enter(Scope.BACKWARD)

        def on_return(value: object) -> None:
            self._tracked.update_gradients()
            leave(value)

        return on_return

    def _on_step(self, frame: FrameType) -> OnReturn | None:
        optimizer = frame_locals.first_argument(frame)
        if isinstance(optimizer, nn.Module):
            return self._modules.on_method(frame)
        if not (optimizers.is_optimizer(optimizer) or self._tracked.find(optimizer)):
            return None
        self._tracked.update_optimizer(optimizer, stepped=False)
        outer_closure = self._closure
        self._closure = _code_of(frame_locals.read_locals(frame).get("closure")) or outer_closure
        leave = self._enter(Scope.OPTIMIZER, optimizer_fact(optimizer))

        def on_return(value: object) -> None:
            self._closure = outer_closure
            self._tracked.update_optimizer(optimizer, stepped=True)
            leave(value)

        return on_return

    def _on_zero_grad(self, frame: FrameType) -> None:
        """The last chance to see gradients that are older than the block."""
        owner = frame_locals.first_argument(frame)
        if isinstance(owner, nn.Module):
            self._tracked.update_module(owner)
        elif optimizers.is_optimizer(owner):
            self._tracked.update_optimizer(owner, stepped=False)

    # Calls that disturb the recording

    def _on_compiler(self, frame: FrameType) -> OnReturn:
        self._emit(notes.COLD_COMPILE)
        return self._enter(Scope.COMPILER)

    def _on_transform(self, frame: FrameType) -> None:
        if PROFILER.records_shapes:
            self._emit(notes.KEPT_ALIVE)

    def _on_resize(self, frame: FrameType) -> OnReturn:
        (tensor,), _ = frame_locals.call_arguments(frame)
        return lambda value: self._tracked.storages.resized(tensor)

    def _on_swap(self, frame: FrameType) -> None:
        """``swap_tensors`` refuses tensors with weak references: ours, and the profiler's."""
        for tensor in frame_locals.call_arguments(frame)[0]:
            self._tracked.drop_references_to(tensor)
        if PROFILER.records_shapes and frames.outside_operators(frame.f_back):
            PROFILER.flush()


def _may_compute(method: str) -> bool:
    return method in ("__call__", "__getitem__") or not method.startswith("__")


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, partial):
        function = function.func
    if not callable(function):
        return None
    function = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    return getattr(function, "__code__", None)
