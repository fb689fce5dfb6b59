"""Keeps an import inside the block from making the first test differ from the others."""

import gc
import sys
from types import FrameType
from typing import ClassVar

from pytest_torchmem import notes
from pytest_torchmem.events import Emit, Enter, Leave, Scope
from pytest_torchmem.recording.tracing.frame_locals import first_argument
from pytest_torchmem.recording.tracing.tracer import OnReturn

_KEEPS_FRAMES = "kept an exception, and so the variables of its callers. Figures may be too high"


class Imports:
    """Opens a `Scope.IMPORT`, and at its end collects the garbage that the import has made.

    A frame that is part of such a cycle holds all its callers, and they hold their tensors.
    """

    _frozen_by: ClassVar["Imports | None"] = None

    def __init__(self, emit: Emit) -> None:
        self._emit, self._is_running = emit, False
        self.only_defines = False
        """An import is running, and has not yet shown itself to be a script that trains."""

    def on_import(self, frame: FrameType) -> OnReturn | None:
        name = str(first_argument(frame))
        if self._is_running or name in sys.modules:
            return None
        self._is_running = self.only_defines = True
        self._emit(Enter(Scope.IMPORT, module=name))
        if Imports._frozen_by is None:
            Imports._frozen_by = self
            gc.freeze()  # The block's own garbage must live as long as it does in any other test.

        def on_return(value: object) -> None:
            if Imports._frozen_by is self:
                gc.collect()
                referrers = gc.get_referrers(frame)  # Such as a frame that it has called.
                if value is not None and any(type(one) is FrameType for one in referrers):
                    self._emit(notes.LAZY_IMPORT.format(module=name, effect=_KEEPS_FRAMES))
            self.close()
            self._emit(Leave(Scope.IMPORT))

        return on_return

    def on_model_call(self, frame: FrameType) -> None:
        self.only_defines = False

    def close(self) -> None:
        self._is_running = self.only_defines = False
        if Imports._frozen_by is self:
            Imports._frozen_by = None
            gc.unfreeze()
