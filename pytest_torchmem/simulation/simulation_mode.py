"""The dispatch mode of ``simulate``."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_torchmem import notes
from pytest_torchmem.analysis.flops.registry import BUILT_IN
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.fake import call_stack
from pytest_torchmem.simulation.fake.dispatch_mode import HOST, OperatorCall, RecordingMode
from pytest_torchmem.simulation.fake.storages import FakeStorages
from pytest_torchmem.simulation.kernels.kernel import Kernel
from pytest_torchmem.simulation.kernels.registry import KERNELS, kernel_of
from pytest_torchmem.simulation.placement import Placement
from pytest_torchmem.simulation.unchecked import UncheckedOperators
from pytest_torchmem.simulation.values.known_values import KnownValues
from pytest_torchmem.simulation.values.unknown_scalar import needs_data
from pytest_torchmem.torch_compat import modes
from pytest_torchmem.torch_compat.autograd import in_backward
from pytest_torchmem.torch_compat.dispatcher import (
    LIFT_FRESH,
    READ_SCALAR,
    all_arguments,
    find_operator,
    only_changes_views,
)
from pytest_torchmem.torch_compat.tensors import is_view

_SCALAR_BYTES = 8
"""Kernels on a GPU accept a lone number from the host."""


class SimulationMode(RecordingMode):  # type: ignore[no-untyped-call]
    """A `RecordingMode` that also follows known values, and imitates the GPU's kernels."""

    def __init__(self, router: EventRouter, before_each_operator: Callable[[], None]) -> None:
        storages = FakeStorages(router.emit_memory, router.gpu.device)
        super().__init__(router, storages, self._after_kernel)
        self.router, self.values, self._before_each_operator = (
            router,
            KnownValues(),
            before_each_operator,
        )
        self.placement, self._unchecked = Placement(), UncheckedOperators()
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
        self._before_each_operator()
        if self._is_host_work(call):
            call.kwargs.pop("pin_memory", None)  # That would take a real GPU.
            with modes.without_fake_mode():
                return call.run()
        if not modes.fake_mode_is_on():
            with self.fakes.mode:
                return self._dispatch(call)
        computes = call.name in BUILT_IN
        if computes and not self.router.queues:
            self.router.end_setup()
        elif self.router.early_free:
            self.router.flush(call.name)
        device = call.kwargs.get("device")
        self.depth += 1
        try:
            result = super()._dispatch(call)
            if self._on_cuda and not only_changes_views(call.operator):
                self.placement.follow(call, result, device)
            return result
        finally:
            self.depth -= 1
            if not self.router.early_free:
                self.router.flush(call.name, computes=computes)

    def _is_host_work(self, call: OperatorCall) -> bool:
        return not any(map(self.fakes.is_fake, call.tensors)) and (
            not modes.fake_mode_is_on()
            or call_stack.works_on_the_host()
            # An import in the block makes constants that outlive it.
            or call_stack.import_depth() > self._imports
        )

    def _with_fakes(self, call: OperatorCall) -> OperatorCall:
        if (device := call.kwargs.get("device")) is not None and device.type != "meta":
            self.router.check_device_index(device)
            call.kwargs["device"] = HOST
        if call.kwargs.get("pin_memory"):
            self.router.note_offloading()
            call.kwargs["pin_memory"] = False
        if call.name == LIFT_FRESH or all(map(self.fakes.is_fake, call.tensors)):
            return call
        return call.map_tensors(self.to_fake)

    def to_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.fakes.is_fake(tensor):
            return tensor
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            raise MeasurementError(
                "a parameter, or another tensor that needs a gradient, was made outside this "
                "simulate block. Build the model inside it, where that costs no memory."
            )
        fake = self.fakes.of(tensor)
        with modes.without_dispatch_modes():
            self.values.remember_storage(fake, tensor)
        return fake

    def _compose(self, call: OperatorCall) -> Any:
        kernel = self.composites.get(call.operator)
        outer, self._running_composite = self._running_composite, kernel
        self.depth += 1
        try:
            if kernel is None:
                return super()._compose(call)
            with self._logged(call):
                compose, gpu = self._on_cuda and kernel.compose, self.router.gpu.spec
                result = compose(gpu, *call.args, **call.kwargs) if compose else NotImplemented
                return call.decompose() if result is NotImplemented else result
        finally:
            self._running_composite = outer
            self.depth -= 1

    def _run(self, call: OperatorCall) -> Any:
        if self._on_cuda and (inside := kernel_of(call.name).inside):
            self._note_if_unchecked(call)
            with self._logged(call), self:
                return inside(all_arguments(call.operator, call.args, call.kwargs))
        return super()._run(call)

    def _compute(self, call: OperatorCall) -> Any:
        kernel, args = kernel_of(call.name), call.args
        if call.name == LIFT_FRESH:
            return args[0] if self.fakes.is_fake(args[0]) else self.values.lift(args[0])
        if call.name == READ_SCALAR:
            return self._compute_from_values(call)
        if kernel.in_place_in_backward and self._would_run_in_place(call):
            for storage in self.storages.storages_of(args[:1]):
                self.router.imitate_in_place(storage)
        if kernel.note:
            self.router.emit(kernel.note)
        try:
            results = kernel.shape_rule or (self._on_cuda and kernel.results)
            # With out=, it has no results of its own.
            result = results(*args) if results and not call.kwargs else call.run()
        except modes.NEEDS_VALUES:
            return self._compute_from_values(call)
        self.values.follow(call, result)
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
        if all(map(self.values.is_known, call.tensors)):
            return self.values.compute(call)
        if call.name != READ_SCALAR:
            raise needs_data(f"the result of {call.name}") from None
        if (answer := call_stack.answer_if_irrelevant()) is not None:
            return answer
        raise needs_data("this branch" if call.args[0].dtype is torch.bool else "this number")

    def _note_if_unchecked(self, call: OperatorCall) -> None:
        if self._on_cuda and self.router.queues and (note := self._unchecked.note_for(call)):
            self.router.emit(note)

    def _after_kernel(self, call: OperatorCall) -> None:
        if self._on_cuda and call.bytes_sent() is not None:
            self.router.emit(notes.COLLECTIVE_STREAMS)
        self._note_if_unchecked(call)
        if not call.reads:  # Tensors on the meta device need no temporaries.
            return
        kernel, on_cuda = kernel_of(call.name), self._on_cuda
        devices = {storage.device for storage in call.reads if storage.size > _SCALAR_BYTES}
        if len(devices) > 1 and call.name != "aten::copy_":
            self.router.emit(notes.HOST_TENSOR)
        copies = kernel.copy_sizes(call.args, call.result, on_cuda=on_cuda)
        workspace = kernel.workspace_sizes(call.args, call.result, on_cuda=on_cuda)
        if on_cuda and kernel.scratch and call.tensors[0].layout is torch.strided:
            arguments = all_arguments(call.operator, call.args, call.kwargs)
            workspace += kernel.scratch(self.router.gpu.spec, arguments, call.result)
        self.storages.allocate_temporaries(copies, workspace)
        if on_cuda and kernel.uses_cublas:
            self.router.flush(call.name, computes=True)
            self.router.gpu.use_cublas("backward" if in_backward() else "forward")
