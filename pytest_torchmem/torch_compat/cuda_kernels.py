"""Python kernels around torch's own CUDA kernels, and a CUDA tensor's bytes seen from the host.

Nothing here calls ``untyped_storage()`` on a CUDA tensor. From torch 2.10 on, the Python object
that it makes holds a reference for good, and autograd then stops accumulating in place.
"""

import ctypes
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pytest_torchmem.torch_compat.dispatcher import OpOverload, find_operator
from pytest_torchmem.torch_compat.modes import without_dispatch_modes

_C: Any = torch._C
_Result = TypeVar("_Result")
_ADDRESS_SPACE = (ctypes.c_char * (sys.maxsize // 2)).from_address(1)
_ONLY_BACKENDS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect)
_ABOVE_BACKENDS = _C._dispatch_keyset_full_after(_C.DispatchKey.PythonTLSSnapshot)
for _key in ("BackendSelect", "Conjugate", "Negative", "ZeroTensor"):
    _ABOVE_BACKENDS = _ABOVE_BACKENDS.remove(_C._parse_dispatch_key(_key))
_ABOVE_BACKENDS -= _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

INDUCTOR_LAUNCHER = ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner")
"""The module and the class whose ``run`` launches each kernel of ``torch.compile``."""
takes_numbers_as_tensors: Callable[[str], bool] = _C._should_allow_numbers_as_tensors
"""Whether Python may pass ``3`` for a tensor to the operator of this name, such as ``add``."""
stored_elements: Callable[[Tensor], int] = Tensor._nnz
storage_identity: Callable[[Tensor], int] = _C._storage_address


class Schema(NamedTuple):
    """What an operator declares about its arguments, each by its name."""

    operator: OpOverload
    names: tuple[str, ...]
    defaults: Mapping[str, Any]
    tensors: tuple[str, ...]
    """The arguments that are a tensor, an optional one, or a list of them."""
    written: tuple[str, ...]
    outs: tuple[str, ...]


def schema_of(name: str) -> Schema:
    packet, _, overload = name.partition(".")
    operator = getattr(find_operator(packet), overload or "default")
    declared = operator._schema.arguments
    return Schema(
        operator,
        tuple(one.name for one in declared),
        {one.name: one.default_value for one in declared if one.has_default_value()},
        tuple(one.name for one in declared if "Tensor" in str(one.type)),
        tuple(one.name for one in declared if one.alias_info and one.alias_info.is_write),
        tuple(one.name for one in declared if one.is_out),
    )


def returns_a_view(name: str) -> bool:
    packet, _, overload = name.partition(".")
    aliases = (result.alias_info for result in _C._get_schema(packet, overload).returns)
    return any(alias is not None and not alias.is_write for alias in aliases)


def _python_kernels(name: str) -> int:
    """How many of its CUDA kernels, overridden ones included, were registered from Python."""
    lines = [line for line in _C._dispatch_dump(name).splitlines() if line.startswith("CUDA")]
    return sum(".py:" in line or "/dev/null" in line for line in lines)


def has_compiled_kernel(name: str) -> bool:
    return not _python_kernels(name)


class OriginalKernel:
    """The kernel that an operator has now, which can still be called after it is overridden."""

    def __init__(self, name: str, key: str) -> None:
        self._name = name
        self._kernel = _C._dispatch_get_computed_kernel_for_dispatch_key(name, key)

    @cached_property
    def _is_python(self) -> bool:
        return _python_kernels(self._name) > 1

    def __call__(self, keys: object, arguments: Mapping[str, Any]) -> Any:
        if not self._is_python:
            return self._kernel.call_boxed(keys, **arguments)
        # Given a mode or a subclass, torch looks a Python kernel up by name, and would find ours.
        plain = {name: _without_subclass(value) for name, value in arguments.items()}
        with without_dispatch_modes() if _C._len_torch_dispatch_stack() else nullcontext():
            return self._kernel.call_boxed(keys, **plain)


def _without_subclass(value: object) -> object:
    if isinstance(value, Tensor) and _C._dispatch_keys(value).has(_C.DispatchKey.Python):
        with _C._DisableTorchDispatch():
            return Tensor._make_subclass(Tensor, value)
    return value


@cache
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def override_kernels(key: str, kernels: Mapping[str, Callable[..., Any]]) -> None:
    """For the rest of the process. Each kernel gets the dispatch keys, and then the arguments."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being overridden.
        for name, kernel in kernels.items():
            namespace, _, operator = name.partition("::")
            _library(namespace).m.impl(operator, key, kernel, True)


def with_plain_operators(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Its operators go straight to their kernels: past autograd, autocast, modes and profilers."""
    with _C._ForceDispatchKeyGuard(_ONLY_BACKENDS, _ABOVE_BACKENDS):
        _C._autograd._enable_record_function(False)
        try:
            return function(*arguments)
        finally:
            _C._autograd._enable_record_function(True)


def process_group_of(boxed: object) -> tuple[str, int, int]:
    """The backend for CUDA, our rank and the size, of a collective's ``process_group``."""
    group = torch.distributed.ProcessGroup.unbox(boxed)  # type: ignore[arg-type]
    return type(group._get_backend(torch.device("cuda"))).__name__, group.rank(), group.size()


@cache
def _get_storage_size() -> Any:
    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return library.aoti_torch_get_storage_size


def storage_size(tensor: Tensor) -> int:
    """In bytes, through torch's stable C interface."""
    size = ctypes.c_int64()
    _get_storage_size()(ctypes.byref(ctypes.c_void_p(tensor._cdata)), ctypes.byref(size))
    return size.value


def owns_its_memory(tensor: Tensor) -> bool:
    """Unlike a CUDA tensor from DLPack, whose storage may lie inside another one."""
    return bool(_C._has_Standard_Deleter(_C._storage_address(tensor)))


def host_memory(address: int, size: int, dtype: torch.dtype) -> Tensor:
    """A flat CPU tensor over memory that it does not own."""
    # Not by `set_`, which under `torchmem run` has a kernel in Python.
    count, offset = size // dtype.itemsize, address - ctypes.addressof(_ADDRESS_SPACE)
    return torch.frombuffer(_ADDRESS_SPACE, dtype=dtype, count=count, offset=offset)


def view_like(flat: Tensor, tensor: Tensor) -> Tensor:
    """The view of ``flat`` that ``tensor`` is of its own storage."""
    view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj():
        _C._set_conj(view, True)
    if tensor.is_neg():
        _C._set_neg(view, True)
    return view
