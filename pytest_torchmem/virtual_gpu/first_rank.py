"""Makes this process rank 0 of a job whose other ranks do not run."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any, TypeAlias

import torch

from pytest_torchmem.torch_compat import process_groups, sharded_state
from pytest_torchmem.virtual_gpu import library
from pytest_torchmem.virtual_gpu.values import INDEX_FACTOR
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes
from pytest_torchmem.virtual_gpu.values.install import answer_cpu_collectives
from pytest_torchmem.virtual_gpu.values.kernels import VirtualValues
from pytest_torchmem.virtual_gpu.wrapping import wrap_after_import

_distributed: Any = torch.distributed
_Arguments: TypeAlias = dict[str, Any]
_OBJECT_COLLECTIVES = ("all_gather_object", "gather_object", "scatter_object_list")
_NO_LIMIT = 2**50


class LocalStore(_distributed.HashStore):  # type: ignore[misc]
    """Takes the place of ``TCPStore``, which would listen on a port and wait for the others."""

    def __init__(self, host_name: str = "", port: int = 0, *args: object, **kwargs: object) -> None:
        super().__init__()
        self.host, self.port = host_name, port


def install(world_size: int, values: VirtualValues) -> None:
    def rendezvous(url: str, **kwargs: object) -> Iterator[tuple[object, int, int]]:
        yield _distributed.HashStore(), 0, world_size

    def init_process_group(original: Callable[..., None], arguments: _Arguments) -> None:
        original(**arguments | {"rank": 0, "world_size": world_size})

    answer_cpu_collectives(values)
    process_groups.never_wait_for_peers()
    process_groups.rendezvous_handlers().update(dict.fromkeys(("env", "tcp", "file"), rendezvous))
    for module, name, wrapper in sharded_state.WRAPPERS:
        wrap_after_import(module, name, wrapper)
    _distributed.TCPStore = LocalStore
    _replace("init_process_group", init_process_group)
    _replace("split_group", _split_group)
    _replace("broadcast_object_list", _broadcast_objects)
    _replace("recv_object_list", _receive_objects)
    _replace("scatter_object_list", _scatter_objects)
    for name in _OBJECT_COLLECTIVES:
        _replace(name, partial(_without_value_limit, values.memory))


def explain_missing_ranks() -> None:
    """For a process that plays no rank. It may still set up a real job for itself."""
    handlers = process_groups.rendezvous_handlers()
    handlers["env"] = partial(_explained, handlers["env"])


def _explained(rendezvous: Callable[..., Iterator[Any]], url: str, **kwargs: Any) -> Iterator[Any]:
    try:
        yield from rendezvous(url, **kwargs)
    except ValueError as error:
        if "not set" not in str(error):
            raise
        raise ValueError(
            f"{error}. This code is written for torchrun. To play rank 0 of N on the virtual GPU, "
            "give --world-size N to torchmem, --torchmem-world-size=N to pytest, or a world_size "
            "above 1 to use_virtual_gpu."
        ) from None


def _replace(name: str, wrapper: Callable[[Any, _Arguments], object]) -> None:
    """``wrapper`` gets the original function, and the arguments of a call by their names."""
    original = getattr(_distributed, name)

    @wraps(original)
    def function(*args: object, **kwargs: object) -> object:
        return wrapper(original, dict(inspect.signature(original).bind(*args, **kwargs).arguments))

    # Each of these has its own reference to it.
    for module in (_distributed, _distributed.distributed_c10d, _distributed.device_mesh):
        if hasattr(module, name):
            setattr(module, name, function)


def _split_group(original: object, arguments: _Arguments) -> object:
    """NCCL would learn the size of our part from the other ranks, so we make it as a new group."""
    parent = arguments.pop("parent_pg", None) or _distributed.group.WORLD
    parts: Sequence[Sequence[int]] = arguments.pop("split_ranks")
    ours = next((part for part in parts if parent.rank() in part), parts[0])
    ranks = [_distributed.get_global_rank(parent, rank) for rank in ours]
    return _distributed.new_group(ranks, **arguments)


def _without_value_limit(
    memory: DeviceBytes, original: Callable[..., None], arguments: _Arguments
) -> None:
    """Objects travel as tensors of bytes, which must hold their values to be unpickled."""

    def set_limit(size: int) -> None:
        memory.limit = size
        library.set_copy_limit(size * INDEX_FACTOR)

    limit = memory.limit
    set_limit(_NO_LIMIT)
    try:
        original(**arguments)
    finally:
        set_limit(limit)


def _source(arguments: _Arguments) -> int:
    """Zero if it is this rank."""
    return int(arguments.get("src") or arguments.get("group_src") or 0)


def _broadcast_objects(original: Callable[..., None], arguments: _Arguments) -> None:
    """Whichever rank sends, it holds our list."""
    original(**arguments | {"src": 0, "group_src": None})


def _receive_objects(original: object, arguments: _Arguments) -> int:
    """Nothing arrives that could be unpickled, so the list stays as it is."""
    group_src, group = arguments.get("group_src"), arguments.get("group")
    if group_src is not None and group is not None:
        return int(_distributed.get_global_rank(group, group_src))
    return _source(arguments)


def _scatter_objects(original: Callable[..., None], arguments: _Arguments) -> None:
    if not _source(arguments):
        original(**arguments)
    elif arguments.get("scatter_object_input_list"):
        original(**arguments | {"src": 0, "group_src": None})
