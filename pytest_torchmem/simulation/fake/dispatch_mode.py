"""Turns the operators that reach a dispatch mode into events."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from pytest_torchmem import notes
from pytest_torchmem.analysis.flops.registry import BUILT_IN, USER_RULES, needs_shapes
from pytest_torchmem.events import Abort, Arguments, BytesSent, End, Operator, Read, Storage
from pytest_torchmem.recording.distributed.collectives import is_input, sends
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.recording.tracking.containers import as_shapes, tensors_in
from pytest_torchmem.recording.tracking.storages import PLAIN_TYPES, size_of
from pytest_torchmem.simulation.fake.call_stack import answer_if_irrelevant
from pytest_torchmem.simulation.fake.event_log import EventLog
from pytest_torchmem.simulation.fake.fake_tensors import FakeTensors
from pytest_torchmem.simulation.fake.storages import FakeStorages
from pytest_torchmem.simulation.kernels.registry import kernel_of
from pytest_torchmem.torch_compat import dispatcher
from pytest_torchmem.torch_compat.autograd import in_backward, latest_sequence
from pytest_torchmem.torch_compat.dispatcher import (
    LIFT_FRESH,
    READ_SCALAR,
    OpOverload,
    is_composite,
    name_of,
)
from pytest_torchmem.torch_compat.distributed import COLLECTIVE_NAMESPACES, load_fake_collective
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

    @staticmethod
    def of(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "OperatorCall":
        tensors = tensors_in((args, kwargs))
        return OperatorCall(operator, name_of(operator), args, dict(kwargs), tensors)

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "OperatorCall":
        args, kwargs = map_tensors(change, (self.args, self.kwargs))
        return self.of(self.operator, args, kwargs)

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def decompose(self) -> Any:
        return dispatcher.decompose(self.operator, self.args, self.kwargs)

    def bytes_sent(self) -> int | None:
        """The size of a collective's inputs; ``None`` for any other operator."""
        if not (self.name.startswith(COLLECTIVE_NAMESPACES) and sends(self.name)):
            return None
        arguments = dispatcher.named_arguments(self.operator, self.args, self.kwargs)
        inputs = [value for key, value in arguments.items() if is_input(key)]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(inputs))


class RecordingMode(DispatchMode):
    """Runs each operator on fake tensors, and logs it with what it allocates."""

    supports_higher_order_operators = True

    def __init__(
        self, log: EventLog, storages: FakeStorages, on_operator: Callable[[OperatorCall], None]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log, self._on_operator = log, on_operator
        self.storages, self.fakes = storages, FakeTensors()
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
        # A fast path: most calls by far ask for a tensor's device.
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
        if call.name == dispatcher.PADDING_CHECK:
            if not torch.is_grad_enabled():
                self._log.emit(notes.PADDING_COUNTED)
            return False
        # A composite gets here only in inference mode, where autograd does not decompose it.
        if is_composite(call.operator):
            with self:
                return self._run_composite(call.operator, *call.args, **call.kwargs)
        return self._run(self._with_fakes(call))

    def _with_fakes(self, call: OperatorCall) -> OperatorCall:
        if call.kwargs.get("device") is not None:
            call.kwargs["device"] = HOST
        # torch.tensor(...) hands over real values, which a small fake tensor remembers.
        keeps_values = call.name == LIFT_FRESH and not call.args[0].is_meta
        if keeps_values or all(map(self.fakes.is_fake, call.tensors)):
            return call
        return call.map_tensors(self.fakes.of)

    def intercepting(self, others: Iterable[OpOverload] = ()) -> AbstractContextManager[None]:
        """Autograd decomposes composite operators, such as ``outer``, before a mode sees them.
        This intercepts those that have a FLOP rule, and the ``others``."""
        operators = set(others)
        for name in map(str, {*BUILT_IN, *USER_RULES}):
            packet = dispatcher.find_operator(name) if name.startswith("aten::") else None
            operators.update(getattr(packet, one) for one in getattr(packet, "overloads", tuple)())
        kernels = {op: partial(self._run_composite, op) for op in filter(is_composite, operators)}
        return dispatcher.overriding_kernels("AutogradCPU", kernels)

    def _run_composite(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_kernel or threading.get_ident() != self._thread:
            return dispatcher.decompose(operator, args, kwargs)
        return self._compose(untraced(OperatorCall.of, operator, args, kwargs))

    def _compose(self, call: OperatorCall) -> Any:
        with self._logged(call) if needs_shapes(call.name) else nullcontext():
            return call.decompose()

    def _run(self, call: OperatorCall) -> Any:
        kernel, reads = kernel_of(call.name), self.storages.storages_of(call.tensors)
        if reads and dispatcher.reads_its_inputs(call.name) and not in_backward():
            self._log.emit(*(Read(storage.device, storage.address, 0) for storage in reads))
        with self._logged(call, self._new_sequence(call.tensors)):
            if kernel.decomposes and dispatcher.can_decompose(call.operator):
                with self:
                    return call.decompose()
            self._in_kernel = True
            try:
                result = self._compute(call)
                if kernel.shrinks_result:
                    storage, size = result.untyped_storage(), size_of(call.args[0])
                    if storage.nbytes() < size:
                        storage.resize_(size)
                results = tensors_in(result)
                self.storages.allocate(results)
                if any(map(_is_sparse, call.tensors + results)):
                    self._log.emit(notes.SPARSE_TENSORS)
                if (sent := call.bytes_sent()) is not None:
                    self._log.emit(BytesSent(self.storages.device, sent))
                self._on_operator(call._replace(result=result, reads=reads))
            finally:
                self._in_kernel = False
        return result

    def _compute(self, call: OperatorCall) -> Any:
        if call.name == READ_SCALAR and (answer := answer_if_irrelevant()) is not None:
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
        """The number of the autograd node just made for this operator or its Function, or -1."""
        sequence = latest_sequence()
        may_own_it = not torch.is_grad_enabled() or any(t.requires_grad for t in tensors)
        if sequence == self._sequence or not may_own_it:
            return -1
        self._sequence = sequence
        return sequence

    def _arguments(self, call: OperatorCall) -> Arguments:
        """A checkpoint's replays never get here, so this call ran even if it allocated nothing."""
        if not needs_shapes(call.name):
            return _NO_ARGUMENTS
        args, kwargs = call.args, call.kwargs
        if overload := dispatcher.overload_of(call.operator):
            args, kwargs = dispatcher.bind_to_schema(call.name, overload, args, kwargs)
        sparse = any(map(_is_sparse, call.tensors))
        shapes = as_shapes(tuple(args)), as_shapes(kwargs)
        return Arguments(*shapes, self.storages.device, sparse, needs_output=False)


def _is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided
