"""Notices work that goes to another thread, where the profiler does not look."""

import _thread
import sys
import threading
from types import FrameType

from pytest_torchmem import notes
from pytest_torchmem.events import Emit
from pytest_torchmem.recording.tracing import frames
from pytest_torchmem.recording.tracing.frame_locals import first_argument
from pytest_torchmem.recording.tracing.tracer import Handler, running_frames
from pytest_torchmem.torch_compat.traced_functions import TracedFunction


def thread_handlers(emit: Emit) -> dict[TracedFunction, Handler]:
    def on_event_loop(frame: FrameType) -> None:
        if getattr(first_argument(frame), "_thread_id", None) not in (None, threading.get_ident()):
            emit(notes.OTHER_THREADS)

    def on_queue(frame: FrameType) -> None:
        not_empty = getattr(first_argument(frame), "not_empty", None)
        if getattr(not_empty, "_waiters", None):
            emit(notes.OTHER_THREADS)

    return {
        TracedFunction.THREAD_START: lambda frame: emit(notes.OTHER_THREADS),
        TracedFunction.EVENT_LOOP_CALL: on_event_loop,
        TracedFunction.QUEUE_PUT: on_queue,
    }


def may_start_a_thread(frame: FrameType) -> bool:
    """``start_new_thread`` is written in C, so a tracer sees only the code that names it."""
    # An outer measurement traces this module, which names it too.
    return frame.f_globals is not globals() and any(
        name == "start_new_thread" or frame.f_globals.get(name) is _thread.start_new_thread
        for name in frame.f_code.co_names
    )


def others_run_user_code() -> bool:
    """Threads that stay inside libraries without torch, such as xdist's, do not count."""
    return any(
        any(map(frames.is_user_code, running_frames(top)))
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
    )
