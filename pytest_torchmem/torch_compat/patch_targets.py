"""The private functions and lists of torch that ``simulate`` patches, as (owner, attribute)."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

_OPTIMIZER: Any = import_module("torch.optim.optimizer")
PARSE_TO = (torch._C._nn, "_parse_to")
TRUNCATED_NORMAL = (torch.nn.init, "_no_grad_trunc_normal_")
OPEN_ZIP_CHECKPOINT = (torch.serialization, "_open_zipfile_writer")
OPEN_PLAIN_CHECKPOINT = (torch.serialization, "_open_file_like")
CHECKPOINT_READERS = [(torch.serialization, "_load"), (torch.serialization, "_legacy_load")]
"""Their second argument is ``map_location``."""
PLACE_LOADED_TENSOR = (torch._utils, "_restore_device_fake_mode")

_INFLATES_STORAGES = any(
    getattr(code, "co_name", "") == "load_tensor" and code.co_varnames[1] == "numel"
    for code in import_module("torch.serialization")._load.__code__.co_consts
)


def origin_in_checkpoint(tensor: torch.Tensor) -> tuple[str, int | None]:
    """Of a tensor that was loaded without data: its device, and where its storage lies."""
    storage: Any = tensor.untyped_storage()
    return storage._fake_device or "cpu", storage._checkpoint_offset


def size_in_checkpoint(tensor: torch.Tensor) -> int:
    """Of such a tensor's storage. torch 2.9 takes its bytes for elements, so it is too large."""
    is_zipped = origin_in_checkpoint(tensor)[1] is not None
    factor = tensor.element_size() if _INFLATES_STORAGES and is_zipped else 1
    return tensor.untyped_storage().nbytes() // factor


@contextmanager
def standing_in_for_factory(name: str, patch: Callable[[], None]) -> Iterator[None]:
    """``with torch.device`` and TorchScript know a factory such as ``torch.tensor`` by identity."""
    builtins = import_module("torch.jit._builtins")._get_builtin_table()
    import_module("torch.utils._device")._device_constructors()  # It caches them on first use.
    operator = builtins.get(id(getattr(torch, name)))
    patch()
    key = id(getattr(torch, name))
    builtins[key] = operator
    try:
        yield
    finally:
        del builtins[key]


def optimizers_device_lists() -> list[tuple[object, str]]:
    """The functions that say where ``foreach`` and ``capturable`` work, wherever they are used."""
    capturable = "_get_capturable_supported_devices"
    modules = [sys.modules[name] for name in list(sys.modules) if name.startswith("torch.optim.")]
    return [
        (_OPTIMIZER, "_get_foreach_kernels_supported_devices"),
        *((module, capturable) for module in modules if hasattr(module, capturable)),
    ]


def compiler_entry() -> tuple[object, str]:
    """Compiled code calls this with its compiler as it starts; other code, with nothing."""
    return import_module("torch._dynamo.eval_frame"), "_callback_from_stance"


def foreach_type_lists() -> list[list[Any]]:
    """Optimizers and gradient clipping loop over tensors of any type that is not in these."""
    return [owner._foreach_supported_types for owner in (_OPTIMIZER, torch.utils._foreach_utils)]
