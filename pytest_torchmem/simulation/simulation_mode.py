"""The dispatch mode of ``simulate``."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_torchmem import notes
from pytest_torchmem.analysis.flops.rules import BUILT_IN
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import BytesSent
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.fake import call_stack
from pytest_torchmem.simulation.fake.collectives import bytes_sent
from pytest_torchmem.simulation.fake.dispatch_mode import HOST, OperatorCall, RecordingMode
from pytest_torchmem.simulation.fake.fake_tensors import FakeTensors
from pytest_torchmem.simulation.fake.storages import FakeStorages
from pytest_torchmem.simulation.kernels.kernel import Kernel
from pytest_torchmem.simulation.kernels.registry import KERNELS, kernel_of
from pytest_torchmem.simulation.values.known_values import KnownValues
from pytest_torchmem.simulation.values.unknown_scalar import needs_data
from pytest_torchmem.torch_compat.autograd import in_backward
from pytest_torchmem.torch_compat.dispatcher import LIFT, READ, find_operator
from pytest_torchmem.torch_compat.modes import (
    NEEDS_VALUES,
    fake_mode_is_on,
    without_dispatch_modes,
    without_fake_mode,
)
from pytest_torchmem.torch_compat.tensors import is_view

_SCALAR = 8
"""Bytes. Kernels on a GPU accept a lone number from the host."""


class SimulationMode(RecordingMode):  # type: ignore[no-untyped-call]
    """Adds to `RecordingMode` the values that are known, and all of the registry of kernels."""

    def __init__(
        self,
        router: EventRouter,
        storages: FakeStorages,
        fakes: FakeTensors,
        values: KnownValues,
        before_each: Callable[[], None],
    ) -> None:
        super().__init__(router.log, storages, fakes, self._after_kernel)
        self._router, self._values, self._before_each = router, values, before_each
        self._on_cuda = router.gpu.is_cuda
        self.composites = {
            getattr(find_operator(name), kernel.overload): kernel
            for name, kernel in KERNELS.items()
            if kernel.adds_in_place or (kernel.compose and self._on_cuda)
        }
        """The operators to intercept before autograd decomposes them."""
        self._running_composite: Kernel | None = None
        self._imports = call_stack.import_depth()
        self.depth = 0
        """How many operators are running."""

    def _dispatch(self, call: OperatorCall) -> Any:
        self._before_each()
        if self._is_host_work(call):
            with without_fake_mode():
                return call.run()
        if not fake_mode_is_on():
            with self._fakes.mode:
                return self._dispatch(call)
        computes = call.name in BUILT_IN
        if computes and not self._router.queues:
            self._router.end_setup()
        elif self._router.awaits_reuse:
            self._router.flush(call.name)
        self.depth += 1
        try:
            return super()._dispatch(call)
        finally:
            self.depth -= 1
            if not self._router.awaits_reuse:
                self._router.flush(call.name, computes=computes)

    def _is_host_work(self, call: OperatorCall) -> bool:
        return not any(map(self._fakes.is_fake, call.tensors)) and (
            not fake_mode_is_on()
            or call_stack.works_on_the_host()
            # A module's constants outlive the block.
            or call_stack.import_depth() > self._imports
        )

    def _with_fakes(self, call: OperatorCall) -> OperatorCall:
        if (device := call.kwargs.get("device")) is not None and device.type != "meta":
            self._router.check_device_index(device)
            call.kwargs["device"] = HOST
        if call.kwargs.get("pin_memory"):
            self._router.note_offloading()
            call.kwargs["pin_memory"] = False
        if call.name == LIFT or all(map(self._fakes.is_fake, call.tensors)):
            return call
        return call.map_tensors(self.to_fake)

    def to_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._fakes.is_fake(tensor):
            return tensor
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            raise MeasurementError(
                "a parameter, or another tensor that needs a gradient, was made outside this "
                "simulate block. Build the model inside it, where that costs no memory."
            )
        fake = self._fakes.of(tensor)
        with without_dispatch_modes():
            self._values.remember_storage(fake, tensor)
        return fake

    def _compose(self, call: OperatorCall) -> Any:
        kernel = self.composites.get(call.operator)
        outer, self._running_composite = self._running_composite, kernel
        self.depth += 1
        try:
            if kernel is None:
                return super()._compose(call)
            with self._logged(call):
                compose, gpu = self._on_cuda and kernel.compose, self._router.gpu.spec
                result = compose(gpu, *call.args, **call.kwargs) if compose else NotImplemented
                return call.decompose() if result is NotImplemented else result
        finally:
            self._running_composite = outer
            self.depth -= 1

    def _compute(self, call: OperatorCall) -> Any:
        kernel, args = kernel_of(call.name), call.args
        if call.name == LIFT:
            return args[0] if self._fakes.is_fake(args[0]) else self._values.lift(args[0])
        if call.name == READ:
            return self._compute_from_values(call)
        if kernel.in_place_in_backward and self._would_run_in_place(call):
            for storage in self._storages.storages_of(args[:1]):
                self._router.may_reuse(storage)
        if kernel.note:
            self._router.emit(kernel.note)
        try:
            has_own_results = self._on_cuda and not call.kwargs  # Not so with out=.
            result = kernel.results(*args) if kernel.results and has_own_results else call.run()
        except NEEDS_VALUES:
            return self._compute_from_values(call)
        self._values.follow(call, result)
        return result

    def _would_run_in_place(self, call: OperatorCall) -> bool:
        """Whether a run without a dispatch mode would write the result over the first argument."""
        if not isinstance(call.args[0], torch.Tensor):
            return False
        if self._running_composite and self._running_composite.adds_in_place:
            return True
        # The engine adds into a gradient only if no other tensor shares its storage.
        if call.name == "aten::add" and is_view(call.args[0]):
            return False
        return in_backward() and not torch.is_grad_enabled() and call_stack.is_autograd_engine()

    def _compute_from_values(self, call: OperatorCall) -> Any:
        if all(map(self._values.is_known, call.tensors)):
            return self._values.compute(call)
        if call.name != READ:
            raise needs_data(f"the result of {call.name}") from None
        if (answer := call_stack.safe_answer()) is not None:
            return answer
        raise needs_data("this branch" if call.args[0].dtype is torch.bool else "this number")

    def _after_kernel(self, call: OperatorCall) -> None:
        if (size := bytes_sent(call)) is not None:
            self._log.emit(BytesSent(self._storages.device, size))
            if self._on_cuda:
                self._router.emit(notes.COLLECTIVE_STREAMS)
        if not call.reads:  # As on the meta device.
            return
        kernel, on_cuda = kernel_of(call.name), self._on_cuda
        devices = {storage.device for storage in call.reads if storage.size > _SCALAR}
        if len(devices) > 1 and call.name != "aten::copy_":
            self._router.emit(notes.HOST_TENSOR)
        self._storages.allocate_temporaries(
            kernel.copy_sizes(call.args, call.result, on_cuda=on_cuda),
            kernel.workspace_sizes(call.args, call.result, on_cuda=on_cuda),
        )
        if on_cuda and kernel.uses_cublas:
            self._router.flush(call.name, computes=True)
            self._router.gpu.use_cublas("backward" if in_backward() else "forward")
