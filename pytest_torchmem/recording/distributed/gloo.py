"""Keeps gloo's threads from deciding when a tensor is freed.

A worker wakes the caller first and lets go of the collective's tensors afterwards. If the caller
drops one in between, it is freed on the worker's thread, later and unseen.
"""

import os
import threading
import time
import weakref
from functools import partial
from types import FrameType

import torch

from pytest_torchmem.recording import native_threads
from pytest_torchmem.recording.tracing.frame_locals import call_arguments, first_argument
from pytest_torchmem.recording.tracing.tracer import OnReturn
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.recording.tracking.storages import PLAIN_TYPES
from pytest_torchmem.torch_compat import distributed
from pytest_torchmem.torch_compat.dispatcher import name_if_operator
from pytest_torchmem.torch_compat.modes import never_compile
from pytest_torchmem.torch_compat.tensors import unwrap

CAN_BE_WATCHED = native_threads.FOLDER.is_dir()
_TIMEOUT, _POLL_INTERVAL = 2.0, 0.0001  # Seconds.


class GlooThreads:
    """Finds gloo's worker threads in /proc, and waits until they have dropped their tensors."""

    def __init__(self) -> None:
        self._names: dict[str, bytes] = {}
        self._inputs: dict[int, list[torch.UntypedStorage]] = {}
        self._weak_references: dict[int, object] = {}
        self.freed_unseen = False

    def find(self) -> set[str]:
        """The threads that may be workers."""
        names = {thread: self._name_of(thread) for thread in native_threads.ids()}
        named = {thread for thread, name in names.items() if name == distributed.GLOO_THREAD_NAME}
        if named or not (in_process_group() and "gloo" in torch.distributed.get_backend_config()):
            return named
        # Older torch gives them no name, so they have the process's.
        inherited = native_threads.status(str(os.getpid()))[0]
        pythons = {str(thread.native_id) for thread in threading.enumerate()}
        return {thread for thread, name in names.items() if name == inherited} - pythons

    def wait_until_idle(self) -> None:
        """A worker that waits for another rank is asleep too, so this cannot deadlock."""
        if not CAN_BE_WATCHED:
            return
        for thread in self.find() - {str(threading.get_native_id())}:
            deadline = time.monotonic() + _TIMEOUT
            while (status := native_threads.status(thread))[1] in native_threads.AT_WORK:
                if time.monotonic() > deadline:
                    if status[0] != distributed.GLOO_THREAD_NAME:
                        self._names[thread] = b"not gloo's, as it never sleeps"
                    break
                time.sleep(_POLL_INTERVAL)

    def on_operator(self, frame: FrameType) -> OnReturn | None:
        """A functional collective may be the last to hold its input, until it is waited for.

        We hold the input just as long, so that it is this thread which frees it.
        """
        if not in_process_group():
            return None
        name = name_if_operator(first_argument(frame)) or ""
        if name == distributed.FUNCTIONAL_WAIT:
            awaited = [storage.data_ptr() for storage in _storages(call_arguments(frame))]
            return lambda value: self._drop_inputs(awaited)
        if name.startswith(distributed.FUNCTIONAL_HOLDING_INPUTS):
            inputs = _storages(call_arguments(frame)[0])
            return lambda value: self._inputs.update(
                {output.data_ptr(): inputs for output in _storages(value)}
            )
        return None

    def watch(self, arguments: object) -> None:
        """Notices if a collective's tensor is freed on another thread: waiting cannot help."""
        ours = threading.get_ident()

        @never_compile
        def on_death(key: int, _reference: object) -> None:
            self._weak_references.pop(key, None)
            self.freed_unseen |= threading.get_ident() != ours

        for storage in _storages(arguments):
            key = id(storage)
            self._weak_references[key] = weakref.ref(storage, partial(on_death, key))

    def close(self) -> None:
        self._weak_references.clear()
        self._inputs.clear()

    def _drop_inputs(self, awaited: list[int]) -> None:
        self.wait_until_idle()
        for address in awaited:
            self._inputs.pop(address, None)

    def _name_of(self, thread: str) -> bytes:
        if thread in self._names:
            return self._names[thread]
        name, state = native_threads.status(thread)
        # A thread that has yet to run has not named itself.
        if state == b"S":
            self._names[thread] = name
        return name


def in_process_group() -> bool:
    # Not by way of torch.distributed, which tests mock.
    return torch.distributed.is_available() and torch.distributed.distributed_c10d.is_initialized()


def _storages(value: object) -> list[torch.UntypedStorage]:
    tensors = (unwrap(tensor) for tensor in tensors_in(value))
    return [
        t.untyped_storage()
        for t in tensors
        if type(t) in PLAIN_TYPES and t.is_cpu and t.layout is torch.strided
    ]
