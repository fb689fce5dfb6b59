"""What the Python stack says about the code that asks for an operator or a value."""

import linecache
import sys
from collections.abc import Iterator
from types import FrameType

from pytest_torchmem.events import SourceLine
from pytest_torchmem.recording.tracing.frames import is_user_code, module_name
from pytest_torchmem.recording.tracing.tracer import running_frames
from pytest_torchmem.text.tables import short_path
from pytest_torchmem.torch_compat.traced_functions import (
    DISPATCH_WRAPPERS,
    ENGINE_CALL,
    HOST_ONLY,
    SAFE_ANSWERS,
)


def safe_answer() -> bool | None:
    """What to tell the code that reads an unknown value; ``None`` if the value matters."""
    places = ((module_name(frame), frame.f_code.co_name) for frame in _stack())
    return next((SAFE_ANSWERS[place] for place in places if place in SAFE_ANSWERS), None)


def works_on_the_host() -> bool:
    return module_name(_caller()).startswith(HOST_ONLY)


def is_autograd_engine() -> bool:
    """Whether torch's C++ code has asked for the operator, and no Python code inside backward."""
    return _caller().f_code.co_name == ENGINE_CALL


def import_depth() -> int:
    return sum(frame.f_code.co_name == "_find_and_load" for frame in _stack())


def running_line() -> SourceLine | None:
    frame = next(filter(is_user_code, _stack()), None)
    return SourceLine(frame.f_code.co_filename, frame.f_lineno) if frame else None


def describe_line(line: SourceLine) -> str:
    return f"{short_path(line.filename)}:{line.lineno}  {linecache.getline(*line).strip()}"


def _caller() -> FrameType:
    wrappers = (*DISPATCH_WRAPPERS, "pytest_torchmem.")
    return next(frame for frame in _stack() if not module_name(frame).startswith(wrappers))


def _stack() -> Iterator[FrameType]:
    return running_frames(sys._getframe(1))
