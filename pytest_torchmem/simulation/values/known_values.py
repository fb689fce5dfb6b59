"""The values of small tensors that follow from constants: positions, masks, step counters.

Code reads these to choose its path, and the path decides the memory. Whatever comes from weights
or from random data stays unknown.
"""

import copy
import weakref
from typing import Any

import torch

from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.fake.dispatch_mode import HOST, OperatorCall
from pytest_torchmem.torch_compat.dispatcher import only_changes_views, written_by
from pytest_torchmem.torch_compat.modes import device_of, without_fake_mode
from pytest_torchmem.torch_compat.tensors import map_tensors

_MAX_BYTES, _MAX_FLOAT_FILL_BYTES = 8 * 2**20, 2**17
_OVERWRITING = {"aten::copy_", "aten::fill_", "aten::zero_"}
_FILLS = ("ones", "zeros", "full")
_FROM_TEMPLATE = {f"aten::{name}" for fill in _FILLS for name in (f"{fill}_like", f"new_{fill}")}
_CHECK_FOR_INF = "aten::_amp_foreach_non_finite_check_and_unscale_"


class KnownValues:
    """Keeps a real copy of each fake storage whose values are known.

    `of` and `remember_storage` run real operators, so call them with the dispatch modes off.
    """

    def __init__(self) -> None:
        self._known = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()

    def is_known(self, tensor: torch.Tensor) -> bool:
        if tensor.layout is not torch.strided:
            return False
        storage = tensor.untyped_storage()
        real = self._known.get(storage)
        return not tensor.numel() or (real is not None and real.nbytes() == storage.nbytes())

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor that shares the memory in which we keep the values."""
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        real = torch.empty(0, dtype=tensor.dtype, device="cpu")
        storage = self._known[tensor.untyped_storage()]
        return real.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def remember_storage(self, tensor: torch.Tensor, real: torch.Tensor) -> None:
        if _is_small(tensor) and not self.is_known(tensor) and real.device.type == "cpu":
            self._known[tensor.untyped_storage()] = copy.copy(real.untyped_storage())

    def lift(self, real: torch.Tensor) -> torch.Tensor:
        """A new fake tensor, whose values we know to be these."""
        device = "meta" if real.is_meta else HOST
        tensor = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)
        with without_fake_mode():
            self._remember(tensor, real)
        return tensor

    def compute(self, call: OperatorCall) -> Any:
        """For an operator whose result has no shape without the values, all of which are known."""
        with without_fake_mode():
            real = call.map_tensors(self.of).run()
        return map_tensors(self.lift, real)

    def follow(self, call: OperatorCall, result: Any) -> None:
        """Repeats a call on the real copies or, if it cannot, forgets the values that it wrote."""
        if only_changes_views(call.operator):
            return
        inputs, results = call.tensors, tensors_in(result)
        needed = inputs[1:] if _ignores_first_input(call, results) else inputs
        if all(map(self.is_known, needed)) and _is_repeatable(call, results):
            try:
                with without_fake_mode():
                    self._repeat(call, results)
            except RuntimeError:  # The CPU has no such kernel.
                self._forget(_written_by(call) + results)
        else:
            self._forget(_written_by(call))

    def _repeat(self, call: OperatorCall, results: list[torch.Tensor]) -> None:
        name, args = call.name, call.args
        if name in _FROM_TEMPLATE:
            call = call._replace(args=(results[0], *args[1:]))
            self._allocate_values(results[0])
        elif name in _OVERWRITING and not self.is_known(args[0]):
            self._allocate_values(args[0])
        real = call.map_tensors(self.of).run()
        for tensor, value in zip(results, tensors_in(real), strict=True):
            if name in _FROM_TEMPLATE or not self.is_known(tensor):
                self._remember(tensor, value)

    def _remember(self, tensor: torch.Tensor, real: torch.Tensor) -> None:
        """Only for a tensor that is alone in its storage, or covers all of it."""
        if self._allocate_values(tensor):
            self.of(tensor).copy_(real.detach())

    def _allocate_values(self, tensor: torch.Tensor) -> bool:
        if small := _is_small(tensor):
            storage = tensor.untyped_storage()
            buffer = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu")
            self._known[storage] = buffer.untyped_storage()
        return small

    def _forget(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout is torch.strided:
                self._known.pop(tensor.untyped_storage(), None)


def _written_by(call: OperatorCall) -> list[torch.Tensor]:
    name, args = call.name, call.args
    # Batch norm and collectives write to more than their schemas admit.
    if "batch_norm" in name or name.startswith("c10d"):
        return call.tensors
    written = tensors_in(written_by(call.operator, args, call.kwargs))
    # Gradients are taken to be finite, so this flag stays known and GradScaler never skips a step.
    found_inf = args[1] if name == _CHECK_FOR_INF else None
    return [tensor for tensor in written if tensor is not found_inf]


def _ignores_first_input(call: OperatorCall, results: list[torch.Tensor]) -> bool:
    name, inputs = call.name, call.tensors
    if name not in _FROM_TEMPLATE:
        return name in _OVERWRITING and _covers_its_storage(inputs[0])
    # Gradients and an optimizer's state start like this too, and together they are not small.
    is_bulk = results[0].is_floating_point() and results[0].nbytes > _MAX_FLOAT_FILL_BYTES
    return not (is_bulk or inputs[0].requires_grad)


def _is_small(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and device_of(tensor).type != "meta"
        and tensor.untyped_storage().nbytes() <= _MAX_BYTES
    )


def _covers_its_storage(tensor: torch.Tensor) -> bool:
    is_dense = _is_small(tensor) and tensor.is_contiguous()
    return is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_repeatable(call: OperatorCall, results: list[torch.Tensor]) -> bool:
    name = call.name
    if not name.startswith("aten::") or "empty" in name or not all(map(_is_small, results)):
        return False
    # A single random number is computed, as for LayerDrop. Larger random tensors stay unknown.
    is_coin_toss = name == "aten::rand" and results[0].numel() == 1
    return is_coin_toss or torch.Tag.nondeterministic_seeded not in call.operator.tags
