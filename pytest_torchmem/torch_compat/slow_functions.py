"""Functions of torch in which a large program spends much time, by module and name."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_SHARDING = "torch.distributed.tensor._sharding_prop"

COMPILERS = (
    ("torch._dynamo.convert_frame", "transform_code_object"),
    ("torch._inductor.compile_fx", "fx_codegen_and_compile"),
)
"""The inner parts of torch.compile. The functions by which the tracer knows it are around them."""
SHARDING_PROPAGATION = (_SHARDING, "ShardingPropagator.propagate_op_sharding_non_cached")
STRIDED_SHARD_CHECK = (_SHARDING, "_propagate_use_strided_shard_flag")
"""It does nothing unless `has_strided_shard`."""
CHUNK_BY_RANK = ("torch.distributed.fsdp._fully_shard._fsdp_param", "_chunk_with_empty")
"""It makes a view of a parameter for each rank."""


def has_strided_shard(schema: Any) -> bool:
    placements = (placement for spec in schema.args_spec for placement in spec.placements)
    return any("StridedShard" in type(placement).__name__ for placement in placements)


def call_unprofiled(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """The profiler misses its operators, though not what they allocate."""
    _C._autograd._enable_record_function(False)
    try:
        return function(*args, **kwargs)
    finally:
        _C._autograd._enable_record_function(True)
