"""Turns the calls of modules into scopes, and finds the models that they belong to."""

import weakref
from types import FrameType

from torch import nn

from pytest_torchmem.events import Emit, Enter, Event, GradientMode, Leave, Scope
from pytest_torchmem.recording.calls.setup import gradient_mode, outermost_call
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.frame_locals import (
    call_arguments,
    first_argument,
    read_locals,
)
from pytest_torchmem.recording.tracing.tracer import OnReturn
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.recording.tracking.owners import owners_of
from pytest_torchmem.recording.tracking.tracked_tensors import Owner, TrackedTensors
from pytest_torchmem.torch_compat.autograd import in_backward
from pytest_torchmem.torch_compat.modes import without_torch_function
from pytest_torchmem.torch_compat.modules import (
    has_own_tensor,
    is_module_state,
    own_buffers,
    own_parameters,
)
from pytest_torchmem.torch_compat.traced_functions import COMPILED_GRAPH


class ModuleCalls:
    """Opens a `Scope.MODULE` for each module that runs, and has its tensors tracked."""

    def __init__(self, tracked: TrackedTensors, emit: Emit) -> None:
        self._tracked, self._emit = tracked, emit
        self._running: list[int] = []
        self._gradient_mode = ""  # That in which the running module was called.
        self._running_methods: list[weakref.ref[nn.Module]] = []
        self._read_by_methods: dict[int, weakref.ref[nn.Module]] = {}
        self._made: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def on_call(self, frame: FrameType) -> OnReturn | None:
        module = first_argument(frame)
        return self._enter(module, frame, direct=False) if isinstance(module, nn.Module) else None

    def on_forward(self, frame: FrameType) -> OnReturn | None:
        """``module.forward(x)`` bypasses ``__call__``."""
        module = first_argument(frame)
        if isinstance(module, nn.Module) and self._running[-1:] != [id(module)]:
            return self._enter(module, frame, direct=True)
        return None

    def on_method(self, frame: FrameType) -> OnReturn | None:
        """A model that is run through ``generate`` or ``training_step`` is never called itself."""
        if self._running or not isinstance(module := first_argument(frame), nn.Module):
            return None
        self._running_methods.append(weakref.ref(module))

        def on_return(value: object) -> None:
            # A method that returns no tensor only builds the model, which may yet be cast.
            if self._read_by_methods and tensors_in(value):
                for reference in self._read_by_methods.values():
                    if (read := reference()) is not None:
                        self._track(read)
            self._running_methods.pop()
            if not self._running_methods:
                self._read_by_methods.clear()

        return on_return

    def on_made(self, frame: FrameType) -> None:
        if isinstance(module := first_argument(frame), nn.Module):
            self._made[id(module)] = module

    def on_attribute(self, frame: FrameType) -> None:
        """``self.table[index]`` uses a module's weights with no call of the module."""
        values = read_locals(frame)
        module, name = values.get("self"), values.get("name")
        if self._running[-1:] == [id(module)] or not isinstance(module, nn.Module):
            return
        if self._tracked.find(module) or not has_own_tensor(module, name):
            return
        if id(module) not in self._made:
            self._track(module)
        elif self._running_methods:
            self._read_by_methods[id(module)] = weakref.ref(module)

    def on_compiled_graph(self, frame: FrameType) -> None:
        """A compiled function calls no module. It passes their tensors to its graph."""
        names = frame.f_back.f_code.co_names if frame.f_back else ()
        if any(name.startswith(COMPILED_GRAPH) for name in names):
            state = filter(is_module_state, call_arguments(frame)[0])
            if unknown := [tensor for tensor in state if not self._tracked.has(tensor)]:
                models, bare = owners_of(unknown)
                for model in models:
                    self._track(model)
                self._tracked.track(bare)

    def _track(self, module: nn.Module) -> Owner:
        with PROFILER.excluded():
            for reference in self._running_methods:
                model = reference()
                if model is not None and any(part is module for part in model.modules()):
                    self._tracked.update_module(model)
                    break
            return self._tracked.update_module(module)

    def _discover(self, module: nn.Module) -> Owner | None:
        new = (part for part in module.modules() if not self._tracked.find(part))
        is_nested = self._running or in_backward()
        if is_nested and not any(own_parameters(part) or own_buffers(part) for part in new):
            # Such as nn.Softmax()(x), or a compiled backward graph: part of the layer that ran it.
            return None
        return self._track(module)

    def _enter(self, module: nn.Module, frame: FrameType, *, direct: bool) -> OnReturn | None:
        owner = self._tracked.find(module) or self._discover(module)
        if owner is None:
            return None
        setup: tuple[Event, ...] = ()
        outer_mode, self._gradient_mode = self._gradient_mode, gradient_mode()
        if not (self._running or in_backward()):
            setup = (outermost_call(owner.number, module, frame),)
        elif self._running and self._gradient_mode != outer_mode:
            setup = (GradientMode(owner.number, self._gradient_mode),)
        self._running.append(id(module))
        self._emit(Enter(Scope.MODULE, owner.layer), *setup)

        def on_return(value: object) -> None:
            self._running.pop()
            self._gradient_mode = outer_mode
            returned = None
            if not self._running:
                with PROFILER.excluded(), without_torch_function():
                    self._tracked.update_module(module)
                    if direct:
                        returned = self._tracked.storages.storages_of(tensors_in(value))
            self._emit(Leave(Scope.MODULE, returned))

        return on_return
