"""Real data that is sent straight to the GPU: from a checkpoint, an array or a real tensor."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import Mock

import torch
from torch import Tensor

from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.simulation.patches.tensor_methods import OF_FAKES, as_device
from pytest_torchmem.torch_compat import patch_targets
from pytest_torchmem.torch_compat.modes import FakeTensor, without_fake_mode

_Function = Callable[..., Any]
_SAFETENSORS_READERS = ("get_tensor", "get_tensors", "get_slice")


class Loading:
    """Makes each such tensor on the host, and then moves it as ``.cuda()`` would."""

    def __init__(self) -> None:
        self._map_location: Any = None
        self._moved: dict[int | None, Tensor] = {}
        """The storages of the checkpoint that is being read, by where they lie in it."""

    def install(self, patcher: Patcher) -> None:
        for name in ("tensor", "as_tensor", "asarray"):
            wrap = partial(patcher.wrap, torch, name, partial(self._from_data, name == "tensor"))
            patcher.enter_context(patch_targets.standing_in_for_factory(name, wrap))
        for reader in patch_targets.CHECKPOINT_READERS:
            patcher.wrap(*reader, self._read_checkpoint)
        patcher.wrap(*patch_targets.PLACE_LOADED_TENSOR, self._place_loaded)
        patcher.wrap(torch.UntypedStorage, "from_file", _on_the_host)
        # It writes through raw pointers. If it were imported in the block, we would come too late.
        with suppress(ImportError):
            reader = import_module("safetensors").safe_open
            for name in filter(partial(hasattr, reader), _SAFETENSORS_READERS):
                patcher.wrap(reader, name, _on_the_host)

    def _from_data(self, copies: bool, original: _Function, *args: Any, **kwargs: Any) -> Any:
        data, device = args[0] if args else None, kwargs.get("device")
        is_storage = isinstance(data, torch.UntypedStorage)
        if not (is_storage or hasattr(data, "__array__")):  # Lists and numbers need no help.
            return original(*args, **kwargs)
        device = torch.get_default_device() if device is None else device
        if not _is_gpu(device):
            return (partial(_on_the_host, original) if is_storage else original)(*args, **kwargs)
        copies, needs_gradient = kwargs.pop("copy", copies), kwargs.pop("requires_grad", False)
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        if not isinstance(data, Tensor):
            data = _on_the_host(original, data, dtype=dtype, device="cpu")
        data = data.detach() if original.__name__ == "tensor" else data
        moved = data.to(device, dtype, copy=bool(copies))
        return moved.requires_grad_() if needs_gradient else moved

    def _read_checkpoint(
        self, original: _Function, file: object, map_location: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._map_location = map_location
        try:
            return original(file, map_location, *args, **kwargs)
        finally:
            self._map_location = None
            self._moved.clear()

    def _place_loaded(self, original: _Function, tensor: Tensor) -> Any:
        """On fake tensors, ``torch.load`` reads no data and ignores ``map_location``."""
        if not isinstance(tensor, FakeTensor):
            return original(tensor)
        saved_on, offset = patch_targets.origin_in_checkpoint(tensor)
        device = _destination(self._map_location, saved_on)
        if not _is_gpu(device):
            if as_device(device).type != "meta":
                tensor.fake_device = torch.device("cpu")
            return tensor
        # Tensors that shared a storage still do.
        if offset is None or offset not in self._moved:
            size = patch_targets.size_in_checkpoint(tensor)
            self._moved[offset] = torch.empty(size, dtype=torch.uint8, device="cpu").to(device)
        whole = self._moved[offset].view(tensor.dtype)
        moved = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
        return moved.requires_grad_(tensor.requires_grad)


def _on_the_host(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    with without_fake_mode():
        return original(*args, **kwargs)


def _is_gpu(device: Any) -> bool:
    return device is OF_FAKES or as_device(device).type == "cuda"


def _destination(map_location: Any, saved_on: str) -> Any:
    if isinstance(map_location, Mapping):
        return map_location.get(saved_on, saved_on)
    if callable(map_location):
        storage = Mock(spec=torch.UntypedStorage)
        if (placed := map_location(storage, saved_on)) is None:
            return saved_on
        return "cpu" if placed is storage or storage.cpu.called else "cuda"
    return saved_on if map_location is None else map_location
