"""Initializers that read what they have drawn, and so are deferred as a whole."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import signature
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.programs.host_weights.deferral import defer
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.storages import DeferredStorages
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.virtual_gpu.import_hooks import after_import

_MEAN_RESIZING = "_init_added_embeddings_weights_with_mean"


def install(storages: DeferredStorages) -> None:
    for name in (host_tensors.TRUNC_NORMAL, "orthogonal_"):
        setattr(torch.nn.init, name, _deferring(storages, getattr(torch.nn.init, name)))
    after_import("transformers.modeling_utils", partial(_defer_mean_resizing, storages))


def _deferring(
    storages: DeferredStorages, original: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    @wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            arguments: dict[str, Any] = {
                "generator": None,
                **signature(original).bind(*args, **kwargs).arguments,
            }
            tensor = arguments["tensor"]
            if isinstance(tensor, Tensor) and host_tensors.has_key(tensor):
                unrecorded(_try_one_element, original, arguments)
                if defer(storages, original, arguments, "tensor", overwrites=True):
                    return tensor
        return original(*args, **kwargs)

    return initialize


def _try_one_element(original: Callable[..., Tensor], arguments: dict[str, Any]) -> None:
    """For the errors and warnings that belong to the call."""
    tensor = arguments["tensor"]
    small = torch.zeros([1] * tensor.ndim, dtype=tensor.dtype, device="cpu")
    original(**arguments | {"tensor": small, "generator": torch.Generator()})


def _defer_mean_resizing(storages: DeferredStorages, module: ModuleType) -> None:
    """``resize_token_embeddings`` draws new rows from the covariance of all the old ones."""
    if (original := getattr(module.PreTrainedModel, _MEAN_RESIZING, None)) is None:
        return

    def draw(old: Tensor, new: Tensor, counts: tuple[int, ...], generator: torch.Generator) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            original(None, SimpleNamespace(weight=old), SimpleNamespace(weight=new), *counts)

    @wraps(original)
    def initialize(model: object, *args: Any, **kwargs: Any) -> None:
        old, new, *counts = signature(original).bind(model, *args, **kwargs).args[1:]
        tensors = {"old": old.weight.data, "new": new.weight.data}
        arguments = {**tensors, "counts": tuple(counts), "generator": None}
        if not defer(storages, draw, arguments, "new", overwrites=False):
            original(model, *args, **kwargs)

    setattr(module.PreTrainedModel, _MEAN_RESIZING, initialize)
