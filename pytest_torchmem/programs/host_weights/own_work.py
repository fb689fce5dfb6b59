"""Keeps our own operators from the recorder."""

from collections.abc import Callable
from typing import TypeVar

from pytest_torchmem.virtual_gpu.values.hiding import hidden, without_line_tracer

_Result = TypeVar("_Result")


def unrecorded(function: Callable[..., _Result], *arguments: object) -> _Result:
    """The tracer must be off too: the profiler would lose its events, and recording would stop."""
    return without_line_tracer(lambda: hidden(function, *arguments))
