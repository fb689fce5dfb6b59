"""What is inside special tensors: wrappers, subclasses, and sparse and oneDNN layouts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

_C: Any = torch._C

DENSE_LAYOUTS = (torch.strided, torch._mkldnn)  # type: ignore[attr-defined]
map_tensors: Callable[[Callable[[Tensor], object], Any], Any]
map_tensors = partial(_pytree.tree_map_only, Tensor)
is_view: Callable[[Tensor], bool] = Tensor._is_view
tolist: Callable[[Tensor], Any] = _C.TensorBase.tolist


def fix_weakref(tensor: Tensor) -> Tensor:
    """Older torch must be told when Python gets a tensor back through a weak reference."""
    _C.TensorBase._fix_weakref(tensor)
    return tensor


def unwrap(tensor: Tensor) -> Tensor:
    """The tensor under the wrappers of ``vmap``, ``grad`` and the like."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def subclass_parts(tensor: Any) -> list[Tensor] | None:
    """The tensors inside a wrapper subclass such as ``DTensor``; ``None`` for any other tensor."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    names, _ = tensor.__tensor_flatten__()
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def rebuild_subclass(tensor: Any, change: Callable[[Any], Any]) -> Tensor:
    """A wrapper subclass like this one, with ``change`` applied to each of its parts."""
    names, context = tensor.__tensor_flatten__()
    parts = {name: change(getattr(tensor, name)) for name in names}
    rebuilt: Tensor = tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    return rebuilt


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, without the coalescing that the public methods demand."""
    return tensor._indices(), tensor._values()


def mkldnn_extent(tensor: Tensor) -> tuple[int, int]:
    """The address and the size in bytes."""
    return torch.ops.mkldnn.data_ptr(tensor), torch.ops.mkldnn._nbytes(tensor)


def swap(first: Tensor, second: Tensor) -> None:
    """``swap_tensors`` without its refusal of weak references, which every fake tensor has."""
    # A real parameter keeps the attributes that its user gave it.
    first.__dict__, second.__dict__ = vars(first) | vars(second), vars(first)
    _C._swap_tensor_impl(first, second)
