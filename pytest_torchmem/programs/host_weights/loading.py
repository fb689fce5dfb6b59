"""Loading a checkpoint maps its large tensors, and reads none of them."""

import io
import os
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pytest_torchmem.programs.host_weights.direct_access import as_bytes, is_deferred, wrap_method
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.pages import FilePlace, OpenFile, Pages
from pytest_torchmem.programs.host_weights.saving import LEFT_OUT
from pytest_torchmem.programs.host_weights.storages import DeferredStorages
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.virtual_gpu.import_hooks import after_import

SMALL_FILE = 64 * 2**20
"""Files of up to this size are read as usual: a dataset may have more than can be kept open."""
_METHOD_IN_ZIP_HEADER = 8


def install(storages: DeferredStorages) -> None:
    _map_slices(storages)
    _map_records(storages)
    after_import("safetensors", _load_through_host)


def _map_slices(storages: DeferredStorages) -> None:
    """safetensors and ``torch.load(mmap=True)`` map the whole file, and take slices of that."""
    files: dict[int, OpenFile] = {}
    original = UntypedStorage.from_file

    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        if (
            shared
            or not os.path.isfile(filename)
            or not SMALL_FILE < nbytes <= os.path.getsize(filename)
        ):
            return original(filename, shared, nbytes)
        with open(filename, "rb") as stream:
            file = OpenFile(stream.fileno())
        pages = Pages(nbytes, FilePlace(file, 0))
        files[pages.address] = file
        weakref.finalize(pages, files.pop, pages.address)
        return unrecorded(pages.tensor).untyped_storage()

    def get_item(original: Callable[..., Any], storage: UntypedStorage, index: Any) -> Any:
        if is_deferred(storages, storage):
            storages.settle_at(storage.data_ptr())
        elif type(index) is slice and storage.device.type == "cpu":
            start, stop, step = index.indices(storage.nbytes())
            file = files.get(storage.data_ptr())
            if file and step == 1 and start < stop and (start, stop) != (0, storage.nbytes()):
                place = FilePlace(file, start)
                if storages.is_worth_deferring(stop - start):
                    return storages.new_storage(stop - start, place)
                if stop - start <= storages.limit:
                    return _read(place, stop - start)
        return original(storage, index)

    UntypedStorage.from_file = staticmethod(from_file)  # type: ignore[method-assign]
    wrap_method(UntypedStorage, "__getitem__", get_item)


def _read(place: FilePlace, size: int) -> UntypedStorage:
    """To touch a mapping would also read megabytes of the neighbours."""
    data = bytearray(size)
    os.preadv(place.file.descriptor, [data], place.offset)
    return unrecorded(lambda: torch.frombuffer(data, dtype=torch.uint8).clone()).untyped_storage()


def _load_through_host(module: ModuleType) -> None:
    """For a GPU, or when told to, safetensors itself reads each tensor from the file."""
    original = module.safe_open

    class MappingSafeOpen:
        """Takes the place of ``safe_open``."""

        def __init__(self, filename: Any, framework: str, device: Any = "cpu", **options: Any):
            is_torch = framework in ("pt", "torch", "pytorch")
            if is_torch and options.get("backend") == "pread":
                del options["backend"]
            self._file = self._on_host = original(filename, framework, device, **options)
            self._device = device
            if is_torch and device not in ("cpu", None):
                self._on_host = original(filename, framework, "cpu", **options)

        def __enter__(self) -> "MappingSafeOpen":
            return self

        def __exit__(self, *error: object) -> None:
            self._file.__exit__(*error)
            self._on_host.__exit__(*error)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._file, name)

        def get_tensor(self, name: str) -> Any:
            tensor = self._on_host.get_tensor(name)
            return tensor if self._on_host is self._file else tensor.to(self._device)

        def get_tensors(self) -> dict[str, Any]:
            return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    vars(module)["safe_open"] = MappingSafeOpen


def _map_records(storages: DeferredStorages) -> None:
    started = time.time_ns()

    class MappingReader(host_tensors.EXTENSION.PyTorchFileReader):  # type: ignore[misc]
        """The reader of ``torch.load``."""

        def __init__(self, source: Any) -> None:
            self._archive = _place_of(source)
            super().__init__(source)

        def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
            if self.has_record(name + LEFT_OUT):
                return as_bytes(storages.new_storage(size))
            if self._archive and kind is UntypedStorage and storages.is_worth_deferring(size):
                file, start = self._archive
                header = start + self.get_record_header_offset(name)
                place = FilePlace(file, start + self.get_record_offset(name))
                status = os.fstat(file.descriptor)
                is_stored = os.pread(file.descriptor, 2, header + _METHOD_IN_ZIP_HEADER) == bytes(2)
                if is_stored and place.offset + size <= status.st_size:
                    # The program may write again to a file that it wrote, under our mapping.
                    if status.st_mtime_ns < started:
                        return as_bytes(storages.new_storage(size, place))
                    if (tensor := _from_holes(storages, place, size)) is not None:
                        return tensor
            return super().get_storage_from_record(name, size, kind)

    host_tensors.EXTENSION.PyTorchFileReader = MappingReader


def _place_of(source: Any) -> FilePlace | None:
    """Where the archive starts, if it is in a large file on disk."""
    stream = getattr(source, "base_stream", source)  # torch.distributed.checkpoint reads a part.
    if type(stream) is not io.BufferedReader or type(stream.raw) is not io.FileIO:
        return None
    if os.fstat(stream.fileno()).st_size <= SMALL_FILE:
        return None
    # A descriptor from `dup` would share its position with the stream.
    with open(f"/proc/self/fd/{stream.fileno()}", "rb") as own:
        return FilePlace(OpenFile(own.fileno()), stream.tell())


def _from_holes(storages: DeferredStorages, place: FilePlace, size: int) -> Tensor | None:
    """Weights that the program saved are holes in the file, between two blocks of zeros."""
    descriptor, end = place.file.descriptor, place.offset + size
    hole = os.lseek(descriptor, place.offset, os.SEEK_HOLE)
    if hole >= end:
        return None
    # The archive's directory follows, so there is data.
    after = min(os.lseek(descriptor, hole, os.SEEK_DATA), end)
    for start, length in ((place.offset, hole - place.offset), (after, end - after)):
        if length > storages.limit or os.pread(descriptor, length, start) != bytes(length):
            return None
    return as_bytes(storages.new_storage(size))
