"""Saving writes zeros for deferred weights, and true values for all else."""

import io
import os
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from torch import Tensor, UntypedStorage

from pytest_torchmem.programs.host_weights.history import Geometry
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.pages import Pages
from pytest_torchmem.programs.host_weights.storages import DeferredStorage, DeferredStorages
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.virtual_gpu.import_hooks import after_import

LEFT_OUT = ".left-out"
"""Ends the name of an empty record that stands for zeros. Only our reader understands it."""
STREAMED_ZEROS = 256 * 2**20
"""A stream cannot have holes, and may be in memory, as Lightning's is. It gets only so many."""


def install(storages: DeferredStorages) -> None:
    streamed = 0

    class SkippingWriter(host_tensors.EXTENSION.PyTorchFileWriter):  # type: ignore[misc]
        """The writer of ``torch.save``."""

        def __init__(self, target: Any, *options: Any) -> None:
            self._can_have_holes = isinstance(target, str) or _is_end_of_file(target)
            super().__init__(target, *options)

        def write_record(self, name: str, data: Any, size: int) -> None:
            nonlocal streamed
            if isinstance(data, UntypedStorage) and data.device.type == "cpu":
                if not _is_left_out(storages, storages.at(data.data_ptr())):
                    storages.settle_at(data.data_ptr())
                elif self._can_have_holes:
                    self.write_record_metadata(name, size)
                    return
                elif (streamed := streamed + size) > STREAMED_ZEROS:
                    name, data, size = name + LEFT_OUT, b"", 0
                else:
                    data = unrecorded(Pages(size).tensor).untyped_storage()
            super().write_record(name, data, size)

    host_tensors.EXTENSION.PyTorchFileWriter = SkippingWriter
    after_import("safetensors.torch", partial(_patch_safetensors, storages))


def _is_end_of_file(stream: Any) -> bool:
    if type(stream) is not io.BufferedWriter or type(stream.raw) is not io.FileIO:
        return False
    is_seekable = stream.seekable() and stream.mode in ("wb", "xb")
    return is_seekable and os.fstat(stream.fileno()).st_size <= stream.tell()


def _is_left_out(storages: DeferredStorages, storage: DeferredStorage | None) -> bool:
    if storage is None or not storage.is_weight:
        return False
    if not storage.history.is_blank:
        storages.report_read()
    return True


def _patch_safetensors(storages: DeferredStorages, module: ModuleType) -> None:
    """It reads through ``data_ptr()``."""

    def saving(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def save(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            zeros: dict[DeferredStorage, UntypedStorage] = {}

            def readable(tensor: Any) -> Any:
                if not isinstance(tensor, Tensor):
                    return tensor
                if (storage := storages.of(tensor)) is None or not _is_left_out(storages, storage):
                    return storages.settle(tensor)
                # Tensors that share a storage still do, since safetensors refuses those.
                if storage not in zeros:
                    zeros[storage] = Pages(storage.history.size).tensor().untyped_storage()
                _, shape, stride, offset = Geometry.of(tensor)
                return tensor.new_empty(0).set_(zeros[storage], offset, shape, stride)

            if isinstance(tensors, dict):
                tensors = {name: unrecorded(readable, tensor) for name, tensor in tensors.items()}
            return original(tensors, *args, **kwargs)

        return save

    for name in ("save", "save_file"):
        setattr(module, name, saving(getattr(module, name)))
