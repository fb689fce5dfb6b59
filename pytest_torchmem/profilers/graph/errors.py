"""Says why a model cannot run on fake tensors, and where."""

import os
from collections.abc import Callable
from traceback import walk_tb
from types import FrameType

from torch import fx

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import SourceLine
from pytest_torchmem.profilers.graph.interpreter import line_of
from pytest_torchmem.recording.tracing.frames import is_user_code
from pytest_torchmem.simulation.fake.call_stack import describe_line
from pytest_torchmem.text.tables import shorten
from pytest_torchmem.torch_compat.dispatcher import name_of
from pytest_torchmem.torch_compat.modes import NEEDS_VALUES


def explain(error: Exception, node: fx.Node | None) -> MeasurementError:
    line = (
        _innermost(error, is_user_code) or (node and line_of(node)) or _innermost(error, _is_layer)
    )
    if isinstance(error, NEEDS_VALUES):
        reason = f"it needs their values, for {name_of(error.func)}"
    else:
        summary = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {shorten(summary, 300)}"
    parts = [f"the model failed on tensors without data: {reason}"]
    if node is not None:
        parts.append(f"  in node {node.name}")
    if line is not None:
        parts.append(f"  at {describe_line(line)}")
    parts.append("If it runs on real ones, use measure, which follows any code.")
    return MeasurementError("\n".join(parts))


def _innermost(error: Exception, wanted: Callable[[FrameType], bool]) -> SourceLine | None:
    lines = [
        SourceLine(f.f_code.co_filename, n) for f, n in walk_tb(error.__traceback__) if wanted(f)
    ]
    return lines[-1] if lines else None


def _is_layer(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" and os.path.exists(frame.f_code.co_filename)
