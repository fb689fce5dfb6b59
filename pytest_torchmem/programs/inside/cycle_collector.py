"""Notices when Python's cycle collector frees GPU memory, which it does at no fixed time."""

import sys

import torch

from pytest_torchmem.torch_compat.modes import never_compile
from pytest_torchmem.torch_compat.whole_program import bytes_allocated


class CollectorWatch:
    """A callback for ``gc.callbacks``."""

    def __init__(self) -> None:
        self.most_freed = self._before = 0

    @never_compile
    def __call__(self, phase: str, info: object) -> None:
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        if phase == "start":
            self._before = bytes_allocated()
        elif (freed := self._before - bytes_allocated()) > self.most_freed:
            caller = sys._getframe().f_back
            # The program's own gc.collect() is at the same place in every run.
            if caller is None or "collect" not in caller.f_code.co_names:
                self.most_freed = freed
