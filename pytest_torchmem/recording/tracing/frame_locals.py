"""Reading a frame's arguments without keeping them alive.

Before Python 3.13, ``frame.f_locals`` is a snapshot that stays on the frame. Left there, it would
hold a tensor after the function has let go of it, and so raise the peak that we are measuring.
"""

import ctypes
import inspect
import sys
from types import FrameType
from typing import Any

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def read_locals(frame: FrameType) -> dict[str, Any]:
    """The locals of a function that is just being called."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    if (3, 11) <= sys.version_info < (3, 13):
        # Write the snapshot back now, or Python does so after the trace call: emptied.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        snapshot.clear()
    return found


def read_running_locals(frame: FrameType) -> dict[str, Any]:
    """The locals of a function that is further up the stack."""
    found = read_locals(frame)
    drop_snapshot(frame)
    return found


def first_argument(frame: FrameType) -> object:
    code = frame.f_code
    # A generator that is resumed may be using its snapshot, as ``locals()``.
    if not code.co_argcount or code.co_flags & _RESUMABLE:
        return None
    return read_locals(frame).get(code.co_varnames[0])


def call_arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword-only arguments, with defaults filled in."""
    values = read_locals(frame)
    names, var_positional, var_keyword = inspect.getargs(frame.f_code)
    count = frame.f_code.co_argcount
    return (
        (*(values[name] for name in names[:count]), *values.get(var_positional or "", ())),
        {name: values[name] for name in names[count:]} | values.get(var_keyword or "", {}),
    )


def drop_snapshot(frame: FrameType) -> None:
    """Python 3.10 takes a snapshot for every trace call; drop the last when tracing stops."""
    if sys.version_info < (3, 11) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals.clear()
