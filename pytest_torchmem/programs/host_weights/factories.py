"""Where deferred tensors come from: ``torch.empty``, ``torch.randn`` and the like."""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_torchmem.programs.host_weights.builtin_functions import Interceptor
from pytest_torchmem.programs.host_weights.deferral import is_ordinary
from pytest_torchmem.programs.host_weights.kernels import to_meta
from pytest_torchmem.programs.host_weights.pages import was_never_written
from pytest_torchmem.programs.host_weights.storages import DeferredStorages
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.modes import without_torch_function
from pytest_torchmem.virtual_gpu.values.device_bytes import is_dense
from pytest_torchmem.virtual_gpu.values.hiding import without_line_tracer

# A program's first large tensors are ordinary ones, so a small program draws the same random
# numbers as without us, and its DataLoader's workers share its data. Layers start as `empty`.
EMPTY_ALLOWANCE = 64 * 2**20
FILLED_ALLOWANCE = 512 * 2**20
MIDDLING_ALLOWANCE = 256 * 2**20
"""After so many bytes of parameters that are just under the limit, those are deferred too."""
_LOWERING = 16
_SEQUENCES = (tuple, list)
_NOT_FOR_META = {"device", "generator", "pin_memory"}
_WIDEST = torch.float64.itemsize
_Fill = Callable[[Tensor, tuple[Any, ...], dict[str, Any]], object]
_FILLS: dict[str, _Fill | None] = {
    "empty": None,
    "zeros": lambda tensor, args, kwargs: None,
    "ones": lambda tensor, args, kwargs: tensor.fill_(1),
    "full": lambda tensor, args, kwargs: tensor.fill_(
        args[1] if args[1:] else kwargs["fill_value"]
    ),
    "rand": lambda tensor, args, kwargs: tensor.uniform_(generator=kwargs.get("generator")),
    "randn": lambda tensor, args, kwargs: tensor.normal_(generator=kwargs.get("generator")),
}


class Factories:
    """Makes large floating-point tensors of the host deferred ones."""

    def __init__(self, storages: DeferredStorages) -> None:
        self._storages = storages
        self._left = {True: EMPTY_ALLOWANCE, False: FILLED_ALLOWANCE}
        self._middling = 0

    def interceptors(self) -> dict[Callable[..., Any], Interceptor]:
        found: dict[Callable[..., Any], Interceptor] = {
            host_tensors.MAKE_SUBCLASS: self._make_subclass,
            torch.normal: partial(self._make, _normal, lambda args: args[2:]),
            torch.empty_strided: partial(self._make, None, lambda args: args),
        }
        for name, fill in _FILLS.items():
            found[getattr(torch, name)] = partial(self._make, fill, lambda args: args)
            found[getattr(torch, f"{name}_like")] = partial(self._make_like, fill)
        return found

    def _make(
        self,
        fill: _Fill | None,
        from_size: Callable[[tuple[Any, ...]], tuple[Any, ...]],
        original: Callable[..., Tensor],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        size = kwargs.get("size") or from_size(args)
        if type(size) is tuple and size and isinstance(size[0], _SEQUENCES):
            size = size[0]
        if (
            isinstance(size, _SEQUENCES)
            and set(map(type, size)) == {int}
            and math.prod(size) * _WIDEST > self._storages.limit
            and _is_for_host(kwargs, host_tensors.default_device_type())
        ):
            return self._make_large(fill, original, args, args, kwargs)
        return original(*args, **kwargs)

    def _make_like(
        self, fill: _Fill | None, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        if (
            args
            and type(model := args[0]) in (Tensor, nn.Parameter)
            and not host_tensors.has_function_mode()  # It would see our questions.
            and is_dense(model)
            and model.numel() * _WIDEST > self._storages.limit
            and _is_for_host(kwargs, model.device.type)
            and not model.is_quantized
        ):
            return self._make_large(fill, original, (to_meta(model), *args[1:]), args, kwargs)
        return original(*args, **kwargs)

    def _make_large(
        self,
        fill: _Fill | None,
        original: Callable[..., Tensor],
        meta_args: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tensor:
        on_meta = {name: kwargs[name] for name in kwargs.keys() - _NOT_FOR_META}
        try:
            like = without_line_tracer(partial(original, *meta_args, **on_meta, device="meta"))
        except (RuntimeError, TypeError):
            like = None
        if like is None:
            return original(*args, **kwargs)  # For torch's own error.
        if not like.is_floating_point() or self._stays_ordinary(like.nbytes, fill is None):
            tensor = original(*args, **kwargs)
            if (
                fill is None and tensor.is_contiguous()
            ):  # So that `_mark_weight` does not count it again.
                ctypes.memset(tensor.data_ptr() + tensor.nbytes // 2, 0, 1)
            return tensor
        tensor = self._storages.new_tensor(like, pinned=bool(kwargs.get("pin_memory")))
        if fill is not None:
            fill(tensor, args, kwargs)
        return tensor.requires_grad_(like.requires_grad)

    def _stays_ordinary(self, size: int, is_empty: bool) -> bool:
        if not self._storages.is_worth_deferring(size):
            return True
        self._left[is_empty] -= size
        return self._left[is_empty] >= 0

    def _make_subclass(self, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """Learns which storages are weights."""
        if len(args) > 1 and type(data := args[1]) in (Tensor, nn.Parameter):
            with without_torch_function():
                if (
                    isinstance(args[0], type)
                    and issubclass(args[0], nn.Parameter)
                    and is_dense(data)
                ):
                    self._count_if_middling(data.nbytes)
                    self._mark_weight(data)
        return original(*args, **kwargs)

    def _count_if_middling(self, size: int) -> None:
        lower = self._storages.gpu_limit // _LOWERING
        if lower < size <= self._storages.gpu_limit:
            self._middling += size
            if self._middling > MIDDLING_ALLOWANCE:
                self._storages.limit = lower

    def _mark_weight(self, data: Tensor) -> None:
        if not is_ordinary(data):
            return
        storage = self._storages.of(data)
        if (
            storage is None
            and data.nbytes > self._storages.limit
            and data.is_contiguous()
            and was_never_written(data.data_ptr(), data.nbytes)  # As after `torch.Tensor(m, n)`.
            and not self._stays_ordinary(data.nbytes, True)
        ):
            storage = self._storages.adopt(data)
        if storage is not None:
            storage.is_weight = True


def _is_for_host(kwargs: dict[str, Any], default: str) -> bool:
    device = kwargs.get("device")
    return (
        str(default if device is None else device).startswith("cpu")
        and kwargs.get("layout") in (None, torch.strided)
        and kwargs.get("out") is None
        and "names" not in kwargs
        and host_tensors.is_plain_call()
    )


def _normal(tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    named = dict(zip(("mean", "std"), args, strict=False)) | kwargs
    tensor.normal_(named["mean"], named["std"], generator=kwargs.get("generator"))
