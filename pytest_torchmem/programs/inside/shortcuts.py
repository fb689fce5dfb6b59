"""Spares a large program the seconds of torch's own work that cannot change its memory."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.torch_compat import slow_functions
from pytest_torchmem.virtual_gpu.wrapping import wrap_after_import

_Function: TypeAlias = Callable[..., object]


def install() -> None:
    for module, function in slow_functions.COMPILERS:
        wrap_after_import(module, function, _call_untraced)
    wrap_after_import(*slow_functions.SHARDING_PROPAGATION, _call_unrecorded)
    wrap_after_import(*slow_functions.CHUNK_BY_RANK, slow_functions.call_unprofiled)
    wrap_after_import(*slow_functions.STRIDED_SHARD_CHECK, _OnceForEachSchema())


def _call_untraced(function: _Function, /, *args: object, **kwargs: object) -> object:
    return untraced(partial(function, *args, **kwargs))


def _call_unrecorded(function: _Function, /, *args: object, **kwargs: object) -> object:
    """Its operators run on fake tensors, and must not count as the program's."""
    with PROFILER.excluded():
        return _call_untraced(function, *args, **kwargs)


class _OnceForEachSchema:
    """For each tensor of a ``foreach`` operator, torch searches them all for a strided shard."""

    def __init__(self) -> None:
        self._schema: object = None
        self._has_one = True

    def __call__(self, check: _Function, strategy: object, schema: object) -> None:
        if schema is not self._schema:
            self._schema, self._has_one = schema, slow_functions.has_strided_shard(schema)
        if self._has_one:
            check(strategy, schema)
