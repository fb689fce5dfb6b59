"""Adds a call to the history of the tensor that it writes, in place of making it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pytest_torchmem.programs.host_weights.history import (
    DeferredCall,
    Geometry,
    History,
    PastTensor,
    split_off_state,
)
from pytest_torchmem.programs.host_weights.own_work import unrecorded
from pytest_torchmem.programs.host_weights.storages import DeferredStorages, is_whole
from pytest_torchmem.virtual_gpu.values.device_bytes import is_dense
from pytest_torchmem.virtual_gpu.values.operators import tensors_in

# A loop that keeps writing to a tensor is work on data, and its history would grow without end.
_MOST_CALLS, _MOST_DEPTH = 1024, 64


def defer(
    storages: DeferredStorages,
    function: Callable[..., object],
    arguments: Mapping[str, Any],
    written: str,
    *,
    overwrites: bool,
    is_copy: bool = False,
) -> bool:
    """Says whether it did. The call must be valid, and write only to the argument ``written``.

    It ``overwrites`` that if it does not read it, and ``is_copy`` if zeros give zeros. A call with
    an argument ``generator`` is random.
    """
    target = arguments[written]
    operands = tensors_in(value for name, value in arguments.items() if name != written)
    if not all(map(is_ordinary, (target, *operands))) or _repeats_elements(target):
        return False
    with storages.lock:
        sources = {id(one): found for one in operands if (found := storages.of(one))}
        histories = tuple(source.history for source in sources.values())
        if any(history.depth >= _MOST_DEPTH for history in histories):
            return False
        storage = storages.of(target)
        if storage is None and sources and overwrites:
            storage = storages.adopt(target)
        if storage is None or not storages.is_worth_deferring(storage.history.size):
            return False
        before = (
            History(storage.history.size) if overwrites and is_whole(target) else storage.history
        )
        if len(before.calls) >= _MOST_CALLS:
            return False
        copies_zeros = is_copy and len(sources) == len(operands)
        if before.is_blank and copies_zeros and all(one.is_blank for one in histories):
            storages.rewrite(storage, before)
        elif not sources and not _pays(storages.limit, before, target, operands):
            storages.rewrite(storage, before)  # What is about to be overwritten is not needed.
            return False
        else:

            def kept(value: object) -> object:
                if not isinstance(value, Tensor):
                    return [kept(part) for part in value] if type(value) is list else value
                if source := sources.get(id(value)):
                    return PastTensor(source.history, Geometry.of(value))
                return unrecorded(value.clone)

            named = {n: Geometry.of(v) if n == written else kept(v) for n, v in arguments.items()}
            state = (
                unrecorded(split_off_state, named["generator"]) if "generator" in named else None
            )
            storages.rewrite(storage, before.then(DeferredCall(function, named, state, histories)))
        storage.is_weight |= any(source.is_weight for source in sources.values())
        return True


def _pays(limit: int, before: History, target: Tensor, operands: list[Tensor]) -> bool:
    """Not for values that exist, which we would have to copy, nor for a small write to zeros."""
    if any(operand.nbytes > limit for operand in operands):
        return False
    return target.nbytes > limit or not before.is_blank


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is on the host, and its values are just what its bytes say."""
    has_flags = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    return tensor.is_cpu and is_dense(tensor) and not has_flags


def _repeats_elements(tensor: Tensor) -> bool:
    """torch refuses to write to those."""
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
