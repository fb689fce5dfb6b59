"""A dispatch key for single CPU tensors, and a way to give a storage other memory.

torch has no call for either, so this writes to fields of its C++ objects. Their places are found by
looking for known values, and not assumed.
"""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pytest_torchmem.torch_compat.dispatcher import OpOverload

_C: Any = torch._C
_WORD = ctypes.sizeof(ctypes.c_uint64)
_PROBE_BYTES = 12345

KEY = "CustomRNGKeyId"
"""torch does not use it. It lies under autograd and the modes, and over the CPU and CUDA."""
_KEY = _C._parse_dispatch_key(KEY)
_KEY_BIT: int = _C.DispatchKeySet(_KEY).raw_repr()

TO_DLPACK = _C._to_dlpack, getattr(_C, "_to_dlpack_versioned", _C._to_dlpack)
MAKE_SUBCLASS = Tensor._make_subclass
"""Every ``Parameter`` is made by it."""
STORAGE_READERS = ("_write_file", "_set_from_file", "_byteswap")
"""Methods of a storage that go to its bytes without an operator."""
TRUNC_NORMAL = "_no_grad_trunc_normal_"
"""In ``torch.nn.init``."""
INDUCTOR_GRAPH = ("torch._inductor.output_code", "CompiledFxGraph")
EXTENSION: Any = _C
"""The module in which ``torch.load`` and ``torch.save`` look up their reader and writer."""
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled


def host_storage(size: int) -> UntypedStorage:
    return UntypedStorage(size, device="cpu")  # type: ignore[no-untyped-call]


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


@cache
def _key_set_offset() -> int:
    probe = torch.empty(0, device="cpu")
    wanted, offset = _C._dispatch_keys(probe).raw_repr(), 0
    while _words(probe._cdata + offset, 1) != [wanted]:
        offset += _WORD
        assert offset < 32 * _WORD, "TensorImpl has changed"
    return offset


@cache
def _memory_fields() -> tuple[int, int]:
    """The offset and the length of a ``StorageImpl``'s pointer, deleter, device and size."""
    probe = host_storage(_PROBE_BYTES)
    words = _words(probe._cdata, 10)
    first, last = words.index(probe.data_ptr()), words.index(_PROBE_BYTES)
    return first * _WORD, (last + 1 - first) * _WORD


def check_layout() -> None:
    """Looks for the fields now, while no mode is on."""
    _key_set_offset(), _memory_fields()


def has_key(tensor: Tensor) -> bool:
    return bool(ctypes.c_uint64.from_address(tensor._cdata + _key_set_offset()).value & _KEY_BIT)


def set_key(tensor: Tensor, present: bool) -> None:
    """Views, ``detach()`` and ``data`` inherit it from then on."""
    keys = ctypes.c_uint64.from_address(tensor._cdata + _key_set_offset())
    keys.value = keys.value | _KEY_BIT if present else keys.value & ~_KEY_BIT


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """Each keeps its allocator, so one that could be resized still can."""
    offset, length = _memory_fields()
    kept = ctypes.string_at(first._cdata + offset, length)
    ctypes.memmove(first._cdata + offset, second._cdata + offset, length)
    ctypes.memmove(second._cdata + offset, kept, length)


def is_only_view(tensor: Tensor) -> bool:
    """Whether nothing else refers to its storage."""
    return bool(_C._storage_Use_Count(_C._storage_address(tensor)) == 1)


def is_plain_call() -> bool:
    """Whether no mode, transform or tracer would see an operator now, and none is running."""
    return not (
        has_function_mode()
        or _C._len_torch_dispatch_stack()
        or _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.ADInplaceOrView)
        or _C._functorch.peek_interpreter_stack()
        or _C._get_tracing_state()
    )


def default_device_type() -> str:
    """What ``set_default_tensor_type`` chose. ``set_default_device`` is a mode."""
    return str(_C._get_default_device())


def below_key(operator: OpOverload, keys: Any, arguments: Mapping[str, Any]) -> Any:
    return operator._handle.redispatch_boxed(keys.remove(_KEY), **arguments)


@cache
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def skip_key(names: Iterable[str]) -> None:
    """These operators run as if their tensors did not have the key."""
    for name in names:
        namespace, _, operator = name.partition("::")
        _library(namespace).m.impl(operator, KEY, torch.library.fallthrough_kernel, False)


def set_fallback(kernel: Callable[..., Any]) -> None:
    """For operators that are defined later. It gets the operator, and then the arguments."""
    _library("_").fallback(kernel, KEY)


def full_name(operator: OpOverload) -> str:
    return str(operator._name)


def is_pointwise(name: str) -> bool:
    """Without making the operator's Python object, which for all of them would take a second."""
    packet, _, overload = name.partition(".")
    return torch.Tag.pointwise in _C._get_operation_overload(packet, overload)[2]
