"""Switches off the recording of shapes where it is not needed: it triples the profiler's cost."""

from collections.abc import Collection, Hashable
from types import FrameType

from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing import frames
from pytest_torchmem.recording.tracing.call_dispatch import OnReturn
from pytest_torchmem.recording.tracing.frame_locals import call_arguments
from pytest_torchmem.recording.tracking.storages import PLAIN_TYPES

# With fewer, two restarts of the profiler cost more than the shapes do.
_FEWEST_PARAMETERS = 16


class ShapeRecording:
    """Whether a recorder wants operators' shapes at this moment."""

    def __init__(self, user_rules: Collection[Hashable], *, wanted: bool) -> None:
        self._user_rules = user_rules
        self.wanted = wanted

    def on_optimizer(self, frame: FrameType) -> OnReturn | None:
        """torch's elementwise optimizers run up to two thirds of a step's operators."""
        if not (self.wanted and self._needs_no_shapes(frame) and frames.outside_operators(frame)):
            return None
        self._set_wanted(False)
        return lambda value: self._set_wanted(True)

    def _needs_no_shapes(self, frame: FrameType) -> bool:
        if any(isinstance(key, str) and key.startswith("aten::") for key in self._user_rules):
            return False
        (parameters, gradients, *_), _ = call_arguments(frame)
        # A subclass may run collectives or products. On a GPU, a restart costs far more.
        return len(parameters) >= _FEWEST_PARAMETERS and all(
            type(tensor) in PLAIN_TYPES and tensor.is_cpu for tensor in (*parameters, *gradients)
        )

    def _set_wanted(self, wanted: bool) -> None:
        self.wanted = wanted
        PROFILER.update_shapes()
