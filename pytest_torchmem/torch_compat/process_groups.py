"""Inside torch.distributed: how ranks meet and make their groups, and a collective's arguments."""

from abc import ABC
from collections.abc import Callable, Sequence
from importlib import import_module
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C._distributed_c10d
_c10d: Any = torch.distributed.distributed_c10d

AGREEMENT_CHECKS = {
    ("torch.distributed.utils", "_verify_param_shape_across_processes"),
    ("torch.distributed.fsdp._exec_order_utils", "_check_order"),
    ("torch.nn.modules._functions", "forward"),
}
"""By module: DDP, FSDP1 and SyncBatchNorm, which read other ranks' sizes to compare with ours."""
_REDUCTION_VARIABLES = {
    "torch.distributed.distributed_c10d": "op",
    "torch.distributed._functional_collectives": "reduceOp",
}


def rendezvous_handlers() -> dict[str, Callable[..., Any]]:
    """By the scheme of an ``init_method``. Each yields a store, a rank and a world size."""
    handlers: dict[str, Any] = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    return handlers


class _UnconnectedGloo(ABC):  # noqa: B024
    """Takes the place of ``ProcessGroupGloo``, whose constructor listens and waits for its peers.

    It gives torch's fake backend, which torch must take for an instance of this class.
    """

    def __new__(cls, store: object, rank: int, size: int, *args: object, **kwargs: object) -> Any:
        return getattr(_C.FakeProcessGroup, "_create_internal", _C.FakeProcessGroup)(rank, size)


def _with_gloo_as_custom(method: Callable[..., None]) -> Callable[..., None]:
    """DDP casts a backend of gloo's type to gloo's class, without a check."""
    types = _C.ProcessGroup.BackendType

    def replaced(one: object) -> object:
        return types.CUSTOM if isinstance(one, types) and one == types.GLOO else one

    return lambda *args: method(*map(replaced, args))


def never_wait_for_peers() -> None:
    """From now on, making a process group opens no socket and needs no other rank."""
    _UnconnectedGloo.register(_C.FakeProcessGroup)
    for name in ("_set_sequence_number_for_group", "_set_default_timeout"):
        setattr(_C.FakeProcessGroup, name, lambda *args: None)
    _c10d.ProcessGroupGloo = _UnconnectedGloo
    for name in ("_register_backend", "_set_default_backend"):
        setattr(_C.ProcessGroup, name, _with_gloo_as_custom(getattr(_C.ProcessGroup, name)))
    # For TORCH_DIST_INIT_BARRIER and TORCH_DISTRIBUTED_DEBUG.
    _c10d._store_based_barrier = lambda *args, **kwargs: None
    _c10d._create_process_group_wrapper = lambda wrapped_pg, *args, **kwargs: wrapped_pg
    # ncclCommSplit is not told the size of the new group, as ncclCommInitRank is.
    _c10d._get_split_source = lambda group: None


def unconnected_group(boxed: object, device: str) -> tuple[int, int] | None:
    """Our rank and the size of a collective's ``process_group``, unless its backend is real."""
    group = _C.ProcessGroup.unbox(boxed)
    if torch.device(device) not in group._device_types:
        return None
    is_fake = isinstance(group._get_backend(torch.device(device)), _C.FakeProcessGroup)
    return (group.rank(), group.size()) if is_fake else None


def reduction_name(boxed: Any) -> str:
    """Such as ``"SUM"``, of a collective's ``reduce_op``."""
    if hasattr(boxed, "op"):
        return str(_C.ReduceOp.RedOpType(boxed.op()).name)
    # torch 2.9 does not show it to Python, so we ask the caller. DDP calls from C++, and sums.
    for frame, _ in walk_stack(None):
        variable = _REDUCTION_VARIABLES.get(frame.f_globals.get("__name__", ""))
        if variable and (op := frame.f_locals.get(variable)) is not None:
            return op.upper() if isinstance(op, str) else str(getattr(op, "op", op).name)
    return "SUM"


def finished(name: str, first_argument: object, outputs: Sequence[Tensor]) -> Any:
    """What the collective of this name returns once it is over: mostly a ``Work``."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(list(outputs))
    work = _C._create_work_from_future(future).boxed()
    return (None, work, (first_argument, work))[len(torch._C._get_schema(name, "").returns)]
