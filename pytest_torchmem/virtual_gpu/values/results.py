"""Gives a CUDA operator's results their values, after its kernel has allocated them."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.cuda_kernels import storage_identity, storage_size
from pytest_torchmem.virtual_gpu.values.cpu_kernels import map_arguments, run_on_cpu
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes, is_dense, storage_address
from pytest_torchmem.virtual_gpu.values.hiding import hidden
from pytest_torchmem.virtual_gpu.values.operators import CudaCall, tensors_in

_CHEAP = 256 * 2**10
"""Arithmetic on made-up floats is only worth its time on tensors of up to this many bytes."""
_SCATTERS = {"_index_put_impl_", "scatter_", "index_copy_", "index_fill_", "masked_fill_", "put_"}


class PendingResults:
    """Made before the CUDA kernel runs, since operators inside it may write to its arguments."""

    def __init__(self, memory: DeviceBytes, call: CudaCall) -> None:
        self._memory, self._call = memory, call
        self._is_computable = memory.captured is None and all(map(memory.is_small, call.read))
        if not self._is_computable:
            return
        self._made_up = [one for one in call.read if one.is_cuda and not memory.is_true(one)]
        self._before: list[tuple[Tensor, int, bytes]] = []
        if updated := {storage_address(tensor) for tensor in call.written if tensor.is_cuda}:
            for tensor in call.read:
                if storage_address(tensor) in updated and memory.is_written(tensor):
                    start, size = tensor.data_ptr(), _extent(tensor)
                    self._before.append((tensor, start, ctypes.string_at(start, size)))

    def finish(self, returned: Any, seed: int | None) -> None:
        results = self._new_results(returned)
        changed = self._call.written + tensors_in(results)
        if not (
            self._is_computable
            and (not self._made_up or self._is_worth_computing(changed))
            and all(tensor.is_cuda for tensor in self._call.written)
            and all(map(self._memory.can_hold_values, changed))
            and hidden(self._compute, results, seed)
        ):
            self._make_up(results)

    def _new_results(self, returned: Any) -> list[Any]:
        """In the order returned, with ``None`` in place of what is no new tensor."""
        results, given = _flat(returned), tensors_in(self._call.arguments.values())
        storages = {storage_identity(tensor) for tensor in given if is_dense(tensor)}
        for place, result in enumerate(results):
            is_tensor = isinstance(result, Tensor)
            if is_tensor and not (is_dense(result) and storage_identity(result) in storages):
                self._memory.forget(result)
            else:
                results[place] = None
        return results

    def _is_worth_computing(self, changed: Sequence[Tensor]) -> bool:
        """Made-up indices and counts must agree with each other, or code that routes will fail."""
        # A comparison of large tensors stays undecided, so that `all` passes and `any` does not.
        if all(one.dtype is torch.bool for one in (*changed, *self._made_up)):
            return any(map(self._memory.is_written, self._made_up))
        return (
            not all(tensor.is_floating_point() for tensor in changed)
            or not any(tensor.is_floating_point() for tensor in self._made_up)
            or all(tensor.nbytes <= _CHEAP for tensor in (*changed, *self._made_up))
        )

    def _compute(self, results: Sequence[Any], seed: int | None) -> bool:
        call, memory = self._call, self._memory
        for tensor, start, saved in self._before:
            if tensor.data_ptr() == start and len(saved) <= storage_size(tensor):
                ctypes.memmove(start, saved, len(saved))
        read = set(map(id, call.read))

        def on_host(tensor: Tensor) -> Tensor:
            return memory.on_host(tensor, to_overwrite=id(tensor) not in read)

        try:
            values = run_on_cpu(call.operator, map_arguments(on_host, call.arguments), seed)
            for tensor in call.written:
                self._settle(tensor)
            if tensors_in(results):
                for result, value in zip(results, _flat(values), strict=True):
                    if result is not None and (value := _shaped_like(result, value)) is not None:
                        on_host(result).copy_(value)
                        self._settle(result)
        except Exception:  # The CPU has no such kernel, or rejects what CUDA would not check.
            for tensor in tensors_in(results):
                memory.forget(tensor)
            return False
        if call.operator.name in _SCATTERS and [*map(id, self._made_up)] == [id(call.written[0])]:
            with suppress(RuntimeError):
                self._settle_scatter()
        return True

    def _settle(self, tensor: Tensor) -> None:
        if not tensor.is_cuda:
            return
        if self._made_up and tensor.is_floating_point() and tensor.itemsize > 1:
            self._memory.on_host(tensor).nan_to_num_(nan=0.5, posinf=1.0)
        self._memory.mark(tensor, true=not self._made_up)

    def _settle_scatter(self) -> None:
        """``inverse = empty_like(order); inverse[order] = arange(n)`` leaves nothing made up."""
        call, target = self._call, self._call.written[0]
        if call.arguments.get("accumulate") or "reduce" in call.arguments:
            return
        arguments = map_arguments(self._memory.on_host, call.arguments)
        starts = (torch.full_like(arguments["self"], start) for start in (0, 1))
        if torch.equal(*(run_on_cpu(call.operator, arguments | {"self": s}, None) for s in starts)):
            self._memory.mark(target, true=True)

    def _make_up(self, results: Sequence[Any]) -> None:
        """What is updated in place keeps its bytes: GradScaler's ``found_inf`` stays zero."""
        call = self._call
        read = set(map(id, call.read))
        for tensor in call.written:
            self._memory.spoil(tensor, overwritten=id(tensor) not in read)
        if call.operator.name in ("all", "topk", "sort"):
            last = [*call.written, *tensors_in(results)][-1:]
            if last and self._memory.can_hold_values(last[0]):
                hidden(self._fill_plausibly, last[0])

    def _fill_plausibly(self, result: Tensor) -> None:
        """Zeros would fail ``isfinite(x).all()``, and send every token to one expert."""
        host, arguments = self._memory.on_host(result), self._call.arguments
        if self._call.operator.name == "all":
            host.fill_(1)
        elif host.ndim:
            dim = arguments.get("dim", -1)
            host = host.movedim(dim, -1)
            places = torch.arange(host.numel(), device="cpu").view(host.shape)
            host.copy_(places % arguments["self"].shape[dim])


def _flat(returned: Any) -> list[Any]:
    if type(returned) in (list, tuple):
        return [leaf for part in returned for leaf in _flat(part)]
    return [returned]


def _extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def _shaped_like(result: Tensor, value: Tensor | int | None) -> Tensor | None:
    """A number stands for a result that only CUDA's backward kernel would read."""
    if isinstance(value, Tensor):
        return value.reshape(result.shape) if value.numel() == result.numel() else None
    return None if value is None else torch.tensor(value, device="cpu")
