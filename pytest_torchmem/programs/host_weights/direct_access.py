"""The ways to a tensor's bytes that are no operator: numpy, DLPack, storages and compiled code."""

import ctypes
import gc
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pytest_torchmem.programs.host_weights.builtin_functions import Interceptor
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.storages import DeferredStorages
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.modes import never_compile, without_torch_function
from pytest_torchmem.virtual_gpu.import_hooks import after_import
from pytest_torchmem.virtual_gpu.values.operators import tensors_in

_TENSOR_READERS = ("numpy", "tolist", "apply_", "map_", "map2_")
_SPARSE_FORMATS = ("coo", "compressed", "csr", "csc", "bsr", "bsc")


def wrap_method(owner: type, name: str, interceptor: Interceptor) -> None:
    original = getattr(owner, name)

    @wraps(original)
    @never_compile
    def method(*args: Any, **kwargs: Any) -> Any:
        return interceptor(original, *args, **kwargs)

    setattr(owner, name, method)


def install(storages: DeferredStorages) -> None:
    for name in _TENSOR_READERS:
        wrap_method(Tensor, name, partial(_settling, storages))
    for name in ("new", "new_tensor"):
        wrap_method(Tensor, name, _without_key)
    for name in host_tensors.STORAGE_READERS:
        wrap_method(UntypedStorage, name, partial(_settling_storage, storages))
    wrap_method(UntypedStorage, "resize_", partial(_resize, storages))
    wrap_method(UntypedStorage, "clone", partial(_clone, storages))
    wrap_method(UntypedStorage, "cpu", partial(_cpu, storages))
    _keep_legacy_types()
    after_import(host_tensors.INDUCTOR_GRAPH[0], partial(_settle_before_inductor, storages))


def interceptors(storages: DeferredStorages) -> dict[Callable[..., Any], Interceptor]:
    sparse = (getattr(torch, f"sparse_{name}_tensor") for name in _SPARSE_FORMATS)
    return {
        **dict.fromkeys(host_tensors.TO_DLPACK, partial(_export, storages)),
        torch.asarray: partial(_as_array, storages),
        # Its kernel is above our key, and reads the tensor itself.
        torch.max_pool1d: partial(_settling, storages),
        **dict.fromkeys(sparse, partial(_settling, storages)),
    }


def _settling(
    storages: DeferredStorages, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and host_tensors.has_key(value):
            with without_torch_function():
                storages.settle(value)
    return original(*args, **kwargs)


def _as_array(
    storages: DeferredStorages, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """torch reads a storage's first byte, to see if it is nested. safetensors passes storages."""
    is_bytes = len(args) == 1 and kwargs.get("dtype") is torch.uint8
    if is_bytes and isinstance(args[0], UntypedStorage) and is_deferred(storages, args[0]):
        return original(as_bytes(args[0]), **kwargs)
    return original(*args, **kwargs)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return unrecorded(lambda: torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))


def _export(
    storages: DeferredStorages, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    capsule = _settling(storages, original, *args, **kwargs)
    for tensor in tensors_in((*args, *kwargs.values())):
        if tensor.is_cpu and tensor.nbytes > storages.limit:
            storages.exported.add(tensor.untyped_storage())
    return capsule


def _settle_before_inductor(storages: DeferredStorages, module: ModuleType) -> None:
    def call(original: Callable[..., Any], graph: object, inputs: list[Any]) -> Any:
        for place in range(len(inputs)):  # No name may keep an input alive: the graph frees them.
            if isinstance(inputs[place], Tensor):
                storages.settle(inputs[place])
        return original(graph, inputs)

    wrap_method(getattr(module, host_tensors.INDUCTOR_GRAPH[1]), "__call__", call)


def _without_key(original: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """These take the tensor's highest dispatch key for its device."""
    return original(_keyless(tensor), *args, **kwargs)


def _keyless(value: Any) -> Any:
    if not (isinstance(value, Tensor) and host_tensors.has_key(value)):
        return value
    return torch.empty(0, dtype=value.dtype, device="cpu")


def _keep_legacy_types() -> None:
    """So does ``isinstance(tensor, torch.FloatTensor)``, whose metaclass refuses ``setattr``."""
    metaclass = type(torch.FloatTensor)
    (attributes,) = gc.get_referents(vars(metaclass))
    original = attributes["__instancecheck__"]
    attributes["__instancecheck__"] = lambda cls, value: original(cls, _keyless(value))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(metaclass))


def is_deferred(storages: DeferredStorages, storage: UntypedStorage) -> bool:
    return storage.device.type == "cpu" and storages.is_deferred(storage.data_ptr())


def _settling_storage(
    storages: DeferredStorages, original: Callable[..., Any], storage: UntypedStorage, *args: Any
) -> Any:
    if is_deferred(storages, storage):
        storages.settle_at(storage.data_ptr())
    return original(storage, *args)


def _resize(
    storages: DeferredStorages, original: Callable[..., Any], storage: UntypedStorage, size: int
) -> Any:
    """FSDP frees a storage by resizing it to nothing."""
    return _settling_storage(storages, original, storage, size) if size else original(storage, size)


def _clone(
    storages: DeferredStorages, original: Callable[..., Any], storage: UntypedStorage
) -> Any:
    """For ``copy.deepcopy``."""
    if is_deferred(storages, storage):
        return storages.new_storage(storage.nbytes()).copy_(storage)
    return original(storage)


def _cpu(storages: DeferredStorages, original: Callable[..., Any], storage: UntypedStorage) -> Any:
    """For ``torch.save``."""
    if storage.device.type == "cuda" and storages.is_worth_deferring(storage.nbytes()):
        return storages.new_storage(storage.nbytes()).copy_(storage)
    return original(storage)
