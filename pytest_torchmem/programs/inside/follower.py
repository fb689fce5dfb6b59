"""Follows one process of the program, from ``import torch`` to its verdict."""

import atexit
import ctypes
import gc
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch

from pytest_torchmem import notes
from pytest_torchmem.notes import Note
from pytest_torchmem.programs import host_weights
from pytest_torchmem.programs.inside import shortcuts
from pytest_torchmem.programs.inside.cycle_collector import CollectorWatch
from pytest_torchmem.programs.inside.device import ProgramCuda
from pytest_torchmem.programs.inside.kernel_watch import KernelWatch
from pytest_torchmem.programs.inside.optimizer_steps import OptimizerSteps
from pytest_torchmem.programs.inside.recorder import ProgramRecorder
from pytest_torchmem.programs.inside.step_analysis import StepAnalysis
from pytest_torchmem.programs.inside.verdict_builder import ProgramFacts, VerdictBuilder
from pytest_torchmem.programs.run_folder import RunFolder
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.text.units import BYTES
from pytest_torchmem.torch_compat.autograd import in_backward
from pytest_torchmem.torch_compat.whole_program import take_over_history
from pytest_torchmem.virtual_gpu import library
from pytest_torchmem.virtual_gpu.activation import active_settings
from pytest_torchmem.virtual_gpu.device import installed_device

_NEGLIGIBLE = 200  # Times smaller than the GPU.


class Follower:
    """Records the process, stops it after its steps, and writes its verdict to the run's folder."""

    def __init__(self, folder: str) -> None:
        settings = active_settings()
        assert settings is not None
        self._settings, self._usable = settings, settings.gpu.usable or 0
        self._folder = RunFolder(folder)
        self._request = self._folder.request()
        self._device = ProgramCuda(settings.gpu)
        self._analysis = StepAnalysis(self._usable)
        self._recorder = ProgramRecorder(self._device, self._analysis.feed)
        self._kernels = KernelWatch(
            settings.gpu, self._device, self._recorder, self._folder.mark_gpu_used
        )
        self._steps = OptimizerSteps(self._after_step)
        self._collector = CollectorWatch()
        self._has_finished = False

    def install(self) -> None:
        values = installed_device().values
        PROFILER.devices["cuda"] = self._device
        self._device.values = values
        values.on_made_up_read = self._device.on_made_up_read
        values.after_kernel = self._kernels.after_kernel
        limit = self._settings.value_limit
        self._report_unseen_reads = host_weights.install(limit, self._device.on_made_up_read)
        library.start_overdraft(self._usable)
        take_over_history()
        self._steps.install()
        shortcuts.install()
        self._recorder.after_optimizer = self._steps.after_other_optimizer
        gc.callbacks.append(self._collector)
        os.register_at_fork(after_in_child=self._recorder.leave_in_fork)
        atexit.register(self._finish)
        os._exit = self._finishing_first(os._exit)  # type: ignore[assignment]

    def _finishing_first(self, exit_now: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        """The children of multiprocessing end without running what ``atexit`` has."""

        def _exit(status: int) -> NoReturn:
            self._finish()
            exit_now(status)

        return _exit

    def _after_step(self) -> None:
        self._recorder.mark_step(f"step {self._steps.count}")
        if self._request.steps is None or self._steps.count < self._request.steps:
            return
        if in_backward() and self._recorder.is_tracing:
            self._recorder.at_next_line = self._stop
        else:
            self._stop()

    def _stop(self) -> NoReturn:
        """Not by an exception, which the program might catch, or answer by saving its state."""
        self._finish(was_stopped=True)
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        ctypes.CDLL(None).fflush(None)
        self._folder.stop_file.touch()
        # This process is killed with all the others, so that none reports another's death.
        while True:
            time.sleep(1)

    def _finish(self, *, was_stopped: bool = False) -> None:
        if self._has_finished:
            return
        self._has_finished = True
        gc.callbacks.remove(self._collector)
        error = getattr(sys, "last_value", None)
        if (
            isinstance(error, KeyError)
            and str(error).strip("'") in self._settings.torchrun_variables()
        ):
            print(
                "torchmem: for a script that torchrun starts, give --world-size N.", file=sys.stderr
            )
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        try:
            self._report_unseen_reads()
            self._recorder.finish()
            installed_device().values.after_kernel = None
            steps = self._steps.count
            devices = (f"cuda:{index}" for index in self._device.history.devices)
            self._analysis.end(f"the part after step {steps}" if steps else "the run", devices)
            capability = self._kernels.least_capability()
            facts = ProgramFacts(steps, was_stopped, error, capability, self._notes())
            builder = VerdictBuilder(self._settings.gpu, self._request, self._analysis, facts)
            if verdict := builder.build(self._device.history):
                self._folder.write_verdict(verdict)
        except Exception:
            print("torchmem failed while working out its verdict:", file=sys.stderr)
            traceback.print_exc()

    def _notes(self) -> list[Note]:
        found = []
        if self._settings.world_size > 1:
            found.append(notes.NCCL_BUFFERS)
        if lagging := self._steps.lagging():
            found.append(notes.IDLE_OPTIMIZER.format(optimizer=" and ".join(lagging)))
        if self._collector.most_freed * _NEGLIGIBLE > self._usable:
            found.append(notes.CYCLES_FREED.format(size=BYTES.format(self._collector.most_freed)))
        return found
