"""The calls of functions and operators that have a FLOP rule of the user's."""

from collections.abc import Container, Hashable, Mapping
from types import FrameType
from typing import Any

from torch.autograd.function import FunctionCtx

from pytest_torchmem.events import Arguments, Emit, Enter, Flops, Leave, Scope
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.frame_locals import call_arguments, first_argument
from pytest_torchmem.recording.tracing.tracer import OnReturn
from pytest_torchmem.recording.tracking.containers import as_shapes, tensors_in
from pytest_torchmem.torch_compat.dispatcher import bind_to_schema, name_if_operator, overload_of
from pytest_torchmem.torch_compat.flop_formulas import apply_formula, registered_formulas
from pytest_torchmem.torch_compat.modes import without_torch_function


class RuleCalls:
    """Opens a `Scope.FLOP_RULE` around each."""

    def __init__(self, user_rules: Container[Hashable], emit: Emit) -> None:
        self._user_rules, self._emit = user_rules, emit

    def on_function(self, frame: FrameType) -> OnReturn:
        positional, keywords = call_arguments(frame)
        # A rule gets the arguments of apply, and the context would keep saved tensors alive.
        if positional and isinstance(positional[0], FunctionCtx):
            positional = positional[1:]
        return self._enter(frame.f_code, positional, keywords)

    def on_operator(self, frame: FrameType) -> OnReturn | None:
        """The arguments are read here, because the profiler records no strings or objects."""
        formulas = registered_formulas()
        if not (self._user_rules or formulas):
            return None
        target = first_argument(frame)
        name = name_if_operator(target)
        if name is None or not (name in self._user_rules or name in formulas):
            return None
        positional, keywords = call_arguments(frame)
        bound = bind_to_schema(name, overload_of(target), positional[1:], keywords)
        return (self._enter if name in self._user_rules else self._enter_formula)(name, *bound)

    def _enter(
        self, key: Hashable, positional: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> OnReturn:
        device = _device_of((positional, keywords))
        with without_torch_function():
            shapes = Arguments(as_shapes(positional), as_shapes(keywords), device)
        self._emit(Enter(Scope.FLOP_RULE, call=(key, shapes)))
        return lambda value: self._emit(Leave(Scope.FLOP_RULE))

    def _enter_formula(
        self, name: str, positional: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> OnReturn:
        """torch's formulas take the result too, so they are applied when the call returns."""
        self._emit(Enter(Scope.FLOP_RULE))

        def on_return(value: object) -> None:
            with PROFILER.excluded(), without_torch_function():
                flops = apply_formula(name, positional, keywords, value)
            self._emit(Leave(Scope.FLOP_RULE), Flops(name, _device_of((positional, value)), flops))

        return on_return


def _device_of(values: object) -> str:
    with without_torch_function():
        return next((str(tensor.device) for tensor in tensors_in(values)), "cpu")
