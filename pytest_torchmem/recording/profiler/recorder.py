"""The recorder for real tensors."""

import gc
import os
import sys
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import ClassVar

from pytest_torchmem import notes
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import Emit, Enter, Event, Leave, Scope
from pytest_torchmem.recording.calls import threads
from pytest_torchmem.recording.calls.frozen_modules import emit_hidden_convolutions
from pytest_torchmem.recording.calls.imports import Imports
from pytest_torchmem.recording.calls.tensorless_functions import TensorlessFunctions
from pytest_torchmem.recording.devices.supported import refusing_mps
from pytest_torchmem.recording.garbage_collection import pause_gc
from pytest_torchmem.recording.process_memory import GrowthMeter
from pytest_torchmem.recording.profiler.event_reader import EventReader
from pytest_torchmem.recording.recorder import Recorder
from pytest_torchmem.recording.shared_profiler import ONE_PROFILER, PROFILER
from pytest_torchmem.recording.tracing import frames
from pytest_torchmem.recording.tracing.frame_locals import call_arguments
from pytest_torchmem.recording.tracing.tracer import CallRefused, OnReturn, running_frames
from pytest_torchmem.recording.tracking.storages import PLAIN_TYPES, StorageTracker
from pytest_torchmem.torch_compat.profiler import ProfilerResults
from pytest_torchmem.torch_compat.traced_functions import ENGINE_CALL, TracedFunction

# Reading a chunk costs up to 7 KB per operator, and there are a few operators to a poll.
_POLLS_PER_CHUNK = 1024
_POLLS_PER_TRY = 16
_GROWTH_BEFORE_GC = 2 * 2**30
# In an optimizer with fewer, two restarts of the profiler cost more than recording shapes does.
_MANY_PARAMETERS = 16


class ProfilerRecorder(Recorder):
    """Reads operators and allocations from torch's profiler, and gives the events to ``consume``.

    ``needs_shapes`` picks the operators whose arguments are wanted; ``None`` records no shapes.
    Source ``lines`` cost more than anything else in code that is mostly Python. An ``optional``
    recorder stops, and fails only at the end, if the block starts a profiler or a simulation.
    One that ``gates`` a test also reports the tensors that operators read, and imports.
    """

    _running: ClassVar[list["ProfilerRecorder"]] = []

    def __init__(
        self,
        to_track: Iterable[object],
        consume: Callable[[list[Event]], None],
        needs_shapes: Callable[[str], bool] | None,
        user_rules: Collection[Hashable],
        *,
        lines: bool = True,
        tensorless: TensorlessFunctions | None = None,
        times: bool = False,
        precise_rss: bool = False,
        optional: bool = False,
        gates: bool = False,
    ) -> None:
        self._consume, self.wants_times, self._optional = consume, times, optional
        self._user_rules, self.wants_shapes = user_rules, needs_shapes is not None
        self._check_mps = refusing_mps()
        self._meter = GrowthMeter(PROFILER.rss, precise=precise_rss)
        self._reader = EventReader(needs_shapes, user_rules, times=times, reads=gates)
        emit = self._emitter()
        storages = StorageTracker(emit)
        super().__init__(to_track, emit, storages, user_rules, lines=lines, tensorless=tensorless)
        self._calls.add(self._reader.collectives.handlers)
        self._calls.add({TracedFunction.ELEMENTWISE_OPTIMIZER: self._on_optimizer})
        self._calls.add({TracedFunction.PROFILER_START: self._on_profiler_start})
        self._imports = Imports(emit)
        if needs_shapes:
            self._calls.add({TracedFunction.MODULE_CALL: partial(emit_hidden_convolutions, emit)})
        if gates:
            self._calls.add({TracedFunction.IMPORT: self._imports.on_import})
            for function in (TracedFunction.MODULE_CALL, TracedFunction.BACKWARD):
                self._calls.add({function: self._imports.on_model_call})

    def _emitter(self) -> Emit:
        return self._reader.emit

    def _start(self, undo: ExitStack, to_track: Iterable[object]) -> None:
        if PROFILER.in_use and not frames.outside_operators(sys._getframe(1)):
            raise MeasurementError(
                "a measurement is running, and another cannot start inside a backward pass, a "
                "checkpoint or an operator. Move its `with` statement outside them."
            )
        self._running.append(self)
        undo.callback(self._running.remove, self)
        self._resume_gc, self._rss_after_gc = pause_gc(), PROFILER.rss()
        undo.callback(self._resume_gc)
        undo.callback(self._imports.close)
        undo.enter_context(self._meter.nvml.opened())
        undo.callback(PROFILER.drop, self)
        PROFILER.join(self)
        undo.callback(self._reader.collectives.gloo.close)
        undo.callback(self.storages.close)
        self.tracked.track(to_track)
        self._look_for_threads()
        self.begin_step()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            PROFILER.others.stop_revived()

    def read(self, results: ProfilerResults) -> None:
        """Another recorder may have ended the chunk, so an error waits for this one's end."""
        try:
            self._consume(self._reader.translate(results))
        except Exception as error:
            self._tracer.active = False
            PROFILER.drop(self)
            self._tracer.fail(error)

    def flush(self) -> None:
        PROFILER.flush()

    def poll(self, frame: FrameType) -> None:
        self._check_mps()
        grown = self._meter.sample() - self._rss_after_gc
        if grown > _GROWTH_BEFORE_GC and gc.isenabled():
            self.emit(Enter(Scope.GARBAGE_COLLECTION))
            gc.collect()
            self._rss_after_gc = self._meter.sample(now=True)
            self.emit(Leave(Scope.GARBAGE_COLLECTION))
        self._flush_if_due(frame)

    def _flush_if_due(self, frame: FrameType) -> None:
        polls = PROFILER.polls_in_chunk = PROFILER.polls_in_chunk + 1
        is_due = polls > _POLLS_PER_CHUNK and not polls % _POLLS_PER_TRY
        if is_due and not self._imports.only_defines and frames.outside_operators(frame):
            PROFILER.flush()

    def begin_step(self) -> None:
        self._meter.begin_step()

    def end_step(self) -> None:
        self._emit_end_of_step()
        PROFILER.flush()
        self._tracer.raise_if_failed()

    def end_warmup(self) -> None:
        self._reader.notes_sent.clear()

    def collect_garbage(self) -> None:
        super().collect_garbage()
        self._rss_after_gc = PROFILER.rss()

    def _finish(self) -> None:
        self._emit_end_of_step()
        PROFILER.leave(self)

    def _emit_end_of_step(self) -> None:
        self._tracer.raise_if_failed()
        self._check_mps()
        self.emit(self._meter.growth())
        # Reading the events releases the tensors that they kept alive.
        if notes.KEPT_ALIVE in self._reader.notes_sent:
            PROFILER.flush()
        self.tracked.update_all()
        if self._reader.collectives.gloo.freed_unseen:
            self.emit(notes.FREED_BY_GLOO)
        self._look_for_threads()

    def _look_for_threads(self) -> None:
        if threads.others_run_user_code():
            self.emit(notes.OTHER_THREADS)

    def _on_optimizer(self, frame: FrameType) -> OnReturn | None:
        """Records no shapes in torch's elementwise optimizers: shapes triple the profiler's cost.

        These optimizers run up to two thirds of a step's operators, and no FLOP rule needs them.
        """
        if not (self.wants_shapes and self._may_skip_shapes(frame)):
            return None
        PROFILER.set_shapes(self, wanted=False)
        return lambda value: PROFILER.set_shapes(self, wanted=True)

    def _may_skip_shapes(self, frame: FrameType) -> bool:
        if any(isinstance(key, str) and key.startswith("aten::") for key in self._user_rules):
            return False
        (parameters, gradients, *_), _ = call_arguments(frame)
        if len(parameters) < _MANY_PARAMETERS:
            return False
        # A subclass may run collectives or products. On a GPU, a restart costs far more.
        are_plain = all(type(t) in PLAIN_TYPES and t.is_cpu for t in (*parameters, *gradients))
        return are_plain and frames.outside_operators(frame)

    def _on_profiler_start(self, frame: FrameType) -> None:
        if not self._optional or _in_nested_backward(frame):
            raise CallRefused(MeasurementError(ONE_PROFILER))
        self._stop_early("it runs a profiler of its own.")

    def _stop_early(self, reason: str) -> None:
        self._tracer.fail(MeasurementError(reason))
        self._undo.close()

    @classmethod
    def stop_all(cls, reason: str, error: str) -> None:
        """Stops the running recorders for this ``reason``, or raises if one is not optional."""
        if not all(recorder._optional for recorder in cls._running):
            raise MeasurementError(error)
        for recorder in cls._running[::-1]:
            recorder._stop_early(reason)

    @classmethod
    def after_fork(cls) -> None:
        """A forked child, such as a DataLoader worker, never reaches the end of the block."""
        for recorder in reversed(cls._running):
            recorder._tracer.stop()
            recorder._resume_gc()


def _in_nested_backward(frame: FrameType) -> bool:
    """There we cannot make way: the outer pass would go on writing to the stopped profiler."""
    return sum(caller.f_code.co_name == ENGINE_CALL for caller in running_frames(frame)) > 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ProfilerRecorder.after_fork)
