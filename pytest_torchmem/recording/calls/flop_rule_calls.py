"""Turns the calls that have a FLOP rule of the user's into scopes."""

from collections.abc import Container, Hashable, Mapping
from types import FrameType
from typing import Any

from torch.autograd.function import FunctionCtx

from pytest_torchmem.events import Arguments, Emit, Enter, Leave, Scope
from pytest_torchmem.recording.tracing.call_dispatch import OnReturn
from pytest_torchmem.recording.tracing.frame_locals import call_arguments, first_argument
from pytest_torchmem.recording.tracking.containers import as_shapes, tensors_in
from pytest_torchmem.torch_compat.dispatcher import bind_to_schema, operator_name, overload_of
from pytest_torchmem.torch_compat.modes import without_torch_function


class FlopRuleCalls:
    """Opens a `Scope.FLOP_RULE` for such a call, with the shapes of its arguments."""

    def __init__(self, user_rules: Container[Hashable], emit: Emit) -> None:
        self._user_rules = user_rules
        self._emit = emit

    def on_function(self, frame: FrameType) -> OnReturn:
        positional, keywords = call_arguments(frame)
        # A rule gets the arguments of apply, and the context would keep saved tensors alive.
        if positional and isinstance(positional[0], FunctionCtx):
            positional = positional[1:]
        return self._enter(frame.f_code, positional, keywords)

    def on_operator(self, frame: FrameType) -> OnReturn | None:
        """Taken here rather than from the profiler, which records no strings or objects."""
        if not self._user_rules:
            return None
        target = first_argument(frame)
        name = operator_name(target)
        if name is None or name not in self._user_rules:
            return None
        positional, keywords = call_arguments(frame)
        overload = overload_of(target)
        bound = bind_to_schema(name, overload, positional[1:], keywords)
        return self._enter(name, *bound)

    def _enter(
        self, key: Hashable, positional: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> OnReturn:
        with without_torch_function():
            device = next((str(t.device) for t in tensors_in((positional, keywords))), "cpu")
            arguments = Arguments(as_shapes(positional), as_shapes(keywords), device)
        self._emit(Enter(Scope.FLOP_RULE, call=(key, arguments)))
        return lambda value: self._emit(Leave(Scope.FLOP_RULE))
