"""What the Python stack says about the code that asks for an operator or a value."""

import linecache
import sys
from collections.abc import Iterator
from types import FrameType

from pytest_torchmem.events import SourceLine
from pytest_torchmem.recording.tracing.frames import module_name
from pytest_torchmem.recording.tracing.tracer import running_frames
from pytest_torchmem.text.tables import short_path
from pytest_torchmem.torch_compat import traced_functions

_GENERATE = "transformers.generation.utils", "generate"


def answer_if_irrelevant() -> bool | None:
    """What to tell the code that reads an unknown value; ``None`` if the value matters."""
    if (module_name(reader := caller()), reader.f_code.co_name) == _GENERATE:
        return False  # Before its loop, it looks at the prompt only to warn of padding.
    answers = traced_functions.SAFE_ANSWERS
    places = ((module_name(frame), frame.f_code.co_name) for frame in _stack())
    return next((answers[place] for place in places if place in answers), None)


def in_generate() -> bool:
    return any((module_name(frame), frame.f_code.co_name) == _GENERATE for frame in _stack())


def works_on_the_host() -> bool:
    return module_name(caller()).startswith(traced_functions.HOST_ONLY)


def is_autograd_engine() -> bool:
    """Whether autograd's C++ code called the operator, and not a hook or a custom backward."""
    return caller().f_code.co_name == traced_functions.ENGINE_CALL


def import_depth() -> int:
    return sum(frame.f_code.co_name == "_find_and_load" for frame in _stack())


def place_of(line: SourceLine | None) -> str:
    return f"{short_path(line.filename)}:{line.lineno}" if line else "an unknown line"


def describe_line(line: SourceLine) -> str:
    return f"{place_of(line)}  {linecache.getline(*line).strip()}"


def caller(skipping: tuple[str, ...] = traced_functions.DISPATCH_WRAPPERS) -> FrameType:
    """The innermost frame outside this package and the modules that ``skipping`` names."""
    wrappers = (*skipping, "pytest_torchmem.")
    return next(frame for frame in _stack() if not module_name(frame).startswith(wrappers))


def _stack() -> Iterator[FrameType]:
    return running_frames(sys._getframe(1))
