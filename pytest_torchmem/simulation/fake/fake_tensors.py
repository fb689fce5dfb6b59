"""Makes a fake tensor for each of the user's tensors, whether that is real, meta or fake."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.fake.restore_state import restoring
from pytest_torchmem.torch_compat import modes, tensors
from pytest_torchmem.torch_compat.modes import without_dispatch_modes, without_torch_function
from pytest_torchmem.torch_compat.modules import state_tables

# By name, since importing some of these takes seconds.
_DATA_PARALLEL = {"DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel"}


class FakeTensors:
    """The fake counterparts of tensors. All are on the CPU, so that every machine agrees."""

    def __init__(self) -> None:
        self.mode = modes.FakeTensorMode(allow_non_fake_inputs=True)
        self.devices: set[str] = set()
        """The kinds of device that the originals are on."""
        self._fakes: dict[int, torch.Tensor] = {}
        self.originals: dict[int, torch.Tensor] = {}
        """By the ``id`` of their fakes."""
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._without_gradient: list[torch.Tensor] = []

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_fake(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            with without_torch_function(), without_dispatch_modes(), torch.inference_mode(False):
                fake = self._make(tensor)
            self._fakes[id(tensor)], self.originals[id(fake)] = fake, tensor
        return self._fakes[id(tensor)]

    def within(self, value: Any) -> Any:
        """The value, with fakes for the tensors in its tuples, lists and dicts."""
        if all(map(self.is_fake, tensors_in(value))):
            return value
        return tensors.map_tensors(self.of, value)

    @contextmanager
    def swapped_into(self, model: nn.Module, inputs: object) -> Iterator[None]:
        """Gives the model fake tensors for the block, then restores it and its inputs."""
        for module in model.modules():
            if _DATA_PARALLEL.intersection(kind.__name__ for kind in type(module).__mro__):
                raise MeasurementError(
                    f"{type(module).__name__} keeps its state where a run on fake tensors would "
                    "damage it. Pass the model as it was before wrapping, or use measure."
                )
        with without_dispatch_modes(), restoring((model, inputs)):
            for module in model.modules():
                for table in state_tables(module):
                    table.update({k: self.of(v) for k, v in table.items() if v is not None})
            try:
                with modes.quiet_fake_tensors(), self.mode, _SwapInFakes(self):
                    yield
            finally:
                # TorchScript and autograd.Function link a tensor to the graph before we see it.
                for tensor in self._without_gradient:
                    tensor.grad = None

    def forget(self) -> None:
        """Drops the fake tensors, and with them their gradients."""
        self._fakes.clear()
        self.originals.clear()

    def is_fake(self, tensor: torch.Tensor) -> bool:
        if modes.belongs_to(tensor, self.mode):
            return True
        # A wrapper, such as a DTensor or one of vmap, is fake if what it wraps is.
        inner = tensors.unwrap(tensor)
        parts = [inner] if inner is not tensor else tensors.subclass_parts(tensor) or []
        return bool(parts) and all(map(self.is_fake, parts))

    def _make(self, tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            raise MeasurementError(
                "the model has lazy layers whose sizes are not known yet: call it once first."
            )
        self.devices.add(tensor.device.type)
        if tensor.requires_grad and tensor.is_leaf and tensor.grad is None:
            self._without_gradient.append(tensor)
        fake = self._like(tensor)
        if isinstance(tensor, nn.Parameter):
            fake = nn.Parameter(fake, tensor.requires_grad)
        elif tensor.requires_grad:
            fake.requires_grad_()
            # Only a tensor that was computed may be changed in place.
            fake = fake if tensor.is_leaf else fake.clone()
        if not isinstance(tensor, modes.FakeTensor):
            vars(fake).update(vars(tensor) | vars(fake))
        return fake

    def _like(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensors.subclass_parts(tensor) is not None:
            return tensors.rebuild_subclass(tensor, self.within)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return self.mode.from_tensor(tensor.detach())
        storage = tensor.untyped_storage()
        if _is_scalar_counter(tensor):
            value = tensor.tolist()
            with self.mode:
                return torch.tensor(value, dtype=tensor.dtype, device="cpu")
        if storage not in self._storages:
            whole = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
            self._storages[storage] = whole.untyped_storage()
        meta = torch.empty(0, dtype=tensor.dtype, device="meta")
        meta.set_(self._storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        return modes.FakeTensor(self.mode, meta, torch.device("cpu"))


def _is_scalar_counter(tensor: torch.Tensor) -> bool:
    """A lone whole number or flag, such as ``num_batches_tracked``. Those keep their values."""
    storage = tensor.untyped_storage()
    return (
        not (tensor.is_floating_point() or tensor.is_complex())
        and storage.device.type != "meta"
        and (tensor.numel(), storage.nbytes()) == (1, tensor.element_size())
    )


class _SwapInFakes(TorchFunctionMode):
    """Catches the tensors in attributes, closures and globals, before autograd sees them."""

    def __init__(self, fakes: FakeTensors) -> None:
        super().__init__()
        self._fakes = fakes

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = self._fakes.within((args, kwargs))
        return func(*args, **kwargs or {})
