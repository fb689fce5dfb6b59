"""A pretend GPU: adds events of CUDA's shape to what the real profiler has recorded."""

import itertools
from types import SimpleNamespace

import torch

from pytest_torchmem.recording.devices import cuda
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.torch_compat import cuda_memory, profiler

SEGMENT = 64 * 2**20


class MockGpu:
    """Reports as CUDACachingAllocator.cpp does: blocks to the profiler, requests to the history."""

    def __init__(self, monkeypatch):
        self.blocks, self.history, self.roots = {}, None, []
        self.reserved, self._clock = 0, itertools.count()
        stop_profiler = profiler.stop
        monkeypatch.setitem(PROFILER.devices, "cuda", cuda.Cuda())
        for owner, name, value in (
            (cuda, "IS_BUILT", True),
            (cuda, "torch", SimpleNamespace(cuda=self, autograd=torch.autograd)),
            (cuda_memory, "snapshot", self._snapshot),
            (cuda_memory, "is_recording_history", lambda: self.history is not None),
            (cuda_memory, "record_history", self.record_history),
            (profiler, "stop", lambda: self._with_our_roots(stop_profiler())),
        ):
            monkeypatch.setattr(owner, name, value)

    def is_initialized(self):
        return True

    def get_allocator_backend(self):
        return "native"

    def record_history(self, enabled):
        self.history = [] if enabled else None

    def allocate(self, address, requested, device="cuda:0"):
        size = -(-requested // 512) * 512
        self.blocks[address] = size, requested
        self.reserved = SEGMENT
        if self.history is not None:
            self.history.append({"action": "alloc", "addr": address, "size": requested})
        return self._report(address, size, device)

    def free(self, address, device="cuda:0"):
        size, requested = self.blocks.pop(address)
        if self.history is not None:
            self.history.append({"action": "free_requested", "addr": address, "size": requested})
        return self._report(address, -size, device)

    def operator(self, name, *children):
        fields = SimpleNamespace(sequence_number=-1)
        return self._item(name, fields, children=list(children), overload_name="")

    def run(self, *roots):
        self.roots += roots

    def _report(self, address, size, device):
        fields = SimpleNamespace(
            device=torch.device(device), ptr=address, alloc_size=size, total_reserved=self.reserved
        )
        return self._item(profiler.ALLOCATION_NAME, fields)

    def _item(self, name, fields, **more):
        return SimpleNamespace(
            name=name, extra_fields=fields, start_time_ns=next(self._clock), **more
        )

    def _snapshot(self):
        blocks = [
            {"address": at, "size": size, "requested_size": requested, "state": "active_allocated"}
            for at, (size, requested) in self.blocks.items()
        ]
        segment = {"device": 0, "total_size": self.reserved, "blocks": blocks}
        return {"segments": [segment] * bool(self.reserved), "device_traces": [self.history or []]}

    def _with_our_roots(self, results):
        real, ours, self.roots = results.experimental_event_tree(), self.roots, []
        for root in ours:
            root.start_tid = real[0].start_tid
        return SimpleNamespace(experimental_event_tree=lambda: real + ours, events=results.events)
