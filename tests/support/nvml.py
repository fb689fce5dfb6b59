"""A stand-in for the NVIDIA driver."""

import os
from types import SimpleNamespace

import pynvml


class Driver:
    """Two GPUs. ``own`` has this process's bytes on each, and ``others`` everybody else's."""

    def __init__(self, monkeypatch, *, tells_processes=True):
        self.own, self.others, self.sessions = [0, 0], [500, 500], 0
        self._tells_processes = tells_processes
        for name in filter(lambda name: name.startswith("nvml"), dir(self)):
            monkeypatch.setattr(pynvml, name, getattr(self, name))
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def nvmlInit(self):
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlDeviceGetCount(self):
        return 2

    def nvmlDeviceGetHandleByIndex(self, index):
        return index

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return ["GPU-first", "GPU-second"].index(uuid)

    def nvmlDeviceGetMemoryInfo(self, gpu):
        return SimpleNamespace(used=self.own[gpu] + self.others[gpu])

    def nvmlDeviceGetComputeRunningProcesses(self, gpu):
        sizes = {os.getpid(): self.own[gpu], os.getpid() + 1: self.others[gpu]}
        return [
            SimpleNamespace(pid=pid, usedGpuMemory=size if self._tells_processes else None)
            for pid, size in sizes.items()
        ]


def without_driver(monkeypatch):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
