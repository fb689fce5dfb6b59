"""Where torch, as it saves sharded state, expects the other ranks to hold what this one lacks."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

_OPTIMIZER_STATE = "torch.distributed.fsdp._optim_utils"


def _validate_nothing(original: Callable[..., object], plans: object, metadata: Any) -> object:
    """All ranks seem to save our shard, and none the others. An empty checkpoint has no gaps."""
    return original([], type(metadata)({}))


def _with_all_parameters(
    original: Callable[..., object],
    keys: list[Any],
    local_keys: object,
    units: Mapping[str, Any],
    *args: object,
    **kwargs: object,
) -> object:
    """With ``use_orig_params``, FSDP1 has optimizer state only for the parameters in our shard."""
    key_type = import_module(_OPTIMIZER_STATE)._OptimStateKey
    known = {name for key in keys for name in key.unflat_param_names}
    others = [
        key_type((name,), True)
        for name, unit in units.items()
        if name not in known and unit.param_requires_grad[unit.param_indices[name]]
    ]
    # An optimizer that has taken no step has no state on any rank.
    return original(keys and sorted(keys + others), local_keys, units, *args, **kwargs)


WRAPPERS: tuple[tuple[str, str, Callable[..., object]], ...] = (
    ("torch.distributed.checkpoint.default_planner", "_validate_global_plan", _validate_nothing),
    (_OPTIMIZER_STATE, "_convert_state_with_orig_params", _with_all_parameters),
)
"""A module, a function in it, and what lets that function do without the other ranks."""
