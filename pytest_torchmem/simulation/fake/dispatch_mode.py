"""Turns the operators that reach a dispatch mode into events."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from pytest_torchmem import notes
from pytest_torchmem.analysis.flops.rules import BUILT_IN, USER_RULES, needs_shapes
from pytest_torchmem.events import Abort, Arguments, End, Operator, Storage
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.recording.tracking.containers import as_shapes, tensors_in
from pytest_torchmem.recording.tracking.storages import PLAIN_TYPES, size_of
from pytest_torchmem.simulation.fake.call_stack import safe_answer
from pytest_torchmem.simulation.fake.event_log import EventLog
from pytest_torchmem.simulation.fake.fake_tensors import FakeTensors
from pytest_torchmem.simulation.fake.storages import FakeStorages
from pytest_torchmem.simulation.kernels.registry import kernel_of
from pytest_torchmem.torch_compat.autograd import latest_sequence
from pytest_torchmem.torch_compat.dispatcher import (
    LIFT,
    PADDING_CHECK,
    READ,
    KernelOverrides,
    OpOverload,
    bind_to_schema,
    can_decompose,
    decompose,
    find_operator,
    is_composite,
    name_of,
    overload_of,
)
from pytest_torchmem.torch_compat.distributed import load_fake_collective
from pytest_torchmem.torch_compat.modes import DispatchMode, FakeTensor, device_of
from pytest_torchmem.torch_compat.tensors import map_tensors

HOST = torch.device("cpu")
_DEVICE = torch.ops.prim.device.default
_NO_ARGUMENTS = Arguments((), needs_output=False)
_OWN_TYPES = {*PLAIN_TYPES, FakeTensor}


class OperatorCall(NamedTuple):
    """One call of an operator. Keeping this would keep its tensors alive."""

    operator: OpOverload
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    """All those among the arguments."""
    result: Any = None
    reads: tuple[Storage, ...] = ()
    """Like ``result``, known once it has run."""

    @classmethod
    def of(
        cls, operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "OperatorCall":
        name = name_of(operator)
        return cls(operator, name, args, dict(kwargs), tensors_in((args, kwargs)))

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "OperatorCall":
        args, kwargs = map_tensors(change, (self.args, self.kwargs))
        return self.of(self.operator, args, kwargs)

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def decompose(self) -> Any:
        return decompose(self.operator, self.args, self.kwargs)


class RecordingMode(DispatchMode):
    """Runs each operator on fake tensors, and logs it with what it allocates."""

    supports_higher_order_operators = True

    def __init__(
        self,
        log: EventLog,
        storages: FakeStorages,
        fakes: FakeTensors,
        on_operator: Callable[[OperatorCall], None],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log = log
        self._storages = storages
        self._fakes = fakes
        self._on_operator = on_operator
        self._sequence = latest_sequence()
        self._thread = threading.get_ident()
        self._in_kernel = False

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # Most calls by far.
        if operator is _DEVICE and type(args[0]) is FakeTensor:
            return device_of(args[0])
        if not _OWN_TYPES.issuperset(types):
            return NotImplemented  # The subclass goes first, and we see what it runs.
        # Working out a result's shape is none of the user's work, and tracing it doubles the time.
        return untraced(lambda: self._dispatch(OperatorCall.of(operator, args, kwargs or {})))

    def _dispatch(self, call: OperatorCall) -> Any:
        if call.name.startswith("prim::"):
            return call.run()
        if call.name.startswith("c10d::"):
            load_fake_collective(call.operator)
        if call.name == PADDING_CHECK:
            if not torch.is_grad_enabled():
                self._log.emit(notes.PADDING_COUNTED)
            return False
        # Only in inference mode do these get here.
        if is_composite(call.operator):
            with self:
                return self._run_composite(call.operator, *call.args, **call.kwargs)
        return self._run(self._with_fakes(call))

    def _with_fakes(self, call: OperatorCall) -> OperatorCall:
        if call.kwargs.get("device") is not None:
            call.kwargs["device"] = HOST
        # torch.tensor(...) hands over real values, which a small fake tensor remembers.
        keeps_values = call.name == LIFT and not call.args[0].is_meta
        if keeps_values or all(map(self._fakes.is_fake, call.tensors)):
            return call
        return call.map_tensors(self._fakes.of)

    @contextmanager
    def intercepting_composites(self, others: Iterable[OpOverload] = ()) -> Iterator[None]:
        """Autograd decomposes some operators before a mode sees them, such as ``outer``. This
        catches those that have a FLOP rule, and the ``others``."""
        operators = set(others)
        for name in {*BUILT_IN, *USER_RULES}:
            packet = find_operator(str(name)) if str(name).startswith("aten::") else None
            operators.update(getattr(packet, one) for one in getattr(packet, "overloads", tuple)())
        with closing(KernelOverrides()) as kernels:
            for operator in filter(is_composite, operators):
                kernels.override(operator, "AutogradCPU", partial(self._run_composite, operator))
            yield

    def _run_composite(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_kernel or threading.get_ident() != self._thread:
            return decompose(operator, args, kwargs)
        return self._compose(untraced(OperatorCall.of, operator, args, kwargs))

    def _compose(self, call: OperatorCall) -> Any:
        if not needs_shapes(call.name):
            return call.decompose()
        with self._logged(call):
            return call.decompose()

    def _run(self, call: OperatorCall) -> Any:
        kernel, reads = kernel_of(call.name), self._storages.storages_of(call.tensors)
        with self._logged(call, self._new_sequence(call.tensors)):
            if kernel.decomposes and can_decompose(call.operator):
                with self:
                    return call.decompose()
            self._in_kernel = True
            try:
                result = self._compute(call)
                if kernel.shrinks_result and result.untyped_storage().nbytes() < size_of(
                    call.args[0]
                ):
                    result.untyped_storage().resize_(size_of(call.args[0]))
                results = tensors_in(result)
                self._storages.allocate(results)
                if any(map(_is_sparse, call.tensors + results)):
                    self._log.emit(notes.SPARSE_TENSORS)
                self._on_operator(call._replace(result=result, reads=reads))
            finally:
                self._in_kernel = False
        return result

    def _compute(self, call: OperatorCall) -> Any:
        if call.name == READ and (answer := safe_answer()) is not None:
            return answer
        return call.run()

    @contextmanager
    def _logged(self, call: OperatorCall, sequence: int = -1) -> Iterator[None]:
        self._log.emit(Operator(call.name, sequence, self._arguments(call)))
        try:
            yield
        except BaseException:
            self._log.emit(Abort())
            raise
        finally:
            self._log.emit(End())

    def _new_sequence(self, tensors: Sequence[torch.Tensor]) -> int:
        """Autograd has made this operator's node by now, or that of the Function around it."""
        sequence = latest_sequence()
        may_own_it = not torch.is_grad_enabled() or any(t.requires_grad for t in tensors)
        if sequence == self._sequence or not may_own_it:
            return -1
        self._sequence = sequence
        return sequence

    def _arguments(self, call: OperatorCall) -> Arguments:
        """A call that gets this far is no checkpoint's replay: it has run, even with no output."""
        if not needs_shapes(call.name):
            return _NO_ARGUMENTS
        args, kwargs = call.args, call.kwargs
        if overload := overload_of(call.operator):
            args, kwargs = bind_to_schema(call.name, overload, args, kwargs)
        sparse = any(map(_is_sparse, call.tensors))
        shapes = as_shapes(tuple(args)), as_shapes(kwargs)
        return Arguments(*shapes, self._storages.device, sparse, needs_output=False)


def _is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided
