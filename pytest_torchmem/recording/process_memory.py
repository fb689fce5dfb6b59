"""The memory of the process, as the operating system and the GPU driver see it."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from io import FileIO
from mmap import PAGESIZE
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch

from pytest_torchmem.events import ProcessGrowth
from pytest_torchmem.recording.devices.cuda import gpus_in_use

# A sample costs some 20 microseconds, and in half a millisecond a line touches a few MiB at most.
_PRECISE_INTERVAL, _USUAL_INTERVAL = 0.0005, 0.004
_process = cache(psutil.Process)


def rss() -> int:
    if sys.platform != "linux":
        return int(_process(os.getpid()).memory_info().rss)
    # psutil would read this through `open`, which the measured test may have mocked.
    with FileIO("/proc/self/statm") as pages:
        return int(pages.readall().split()[1]) * PAGESIZE


def release_free_memory() -> None:
    """glibc keeps what was freed, and a block that reuses it would not make the process grow."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class NvmlReading(NamedTuple):
    """Bytes in use on the GPUs that can be read. Both are ``None`` without a driver or a GPU."""

    process: int | None = None
    """Also ``None`` if the driver does not say, as in containers, on WDDM and on WSL2."""
    total: int | None = None
    is_listed: bool = True
    """If not, this process has nothing there, or the driver knows it by another id."""


class NvmlReader:
    """Reads GPU memory from NVML. ``chosen`` has torch's device indices, or ``None`` for all."""

    def __init__(self, chosen: Sequence[int] | None = None) -> None:
        self._chosen = chosen
        self._handles: list[Any] = []

    @contextmanager
    def opened(self) -> Iterator[None]:
        # Not at the top: the deprecated pynvml distribution, if it is installed, warns on import.
        import pynvml

        self._nvml, started = pynvml, False
        try:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                started = True
                self._handles = self._find_handles()
            yield
        finally:
            self._handles = []
            if started:
                with suppress(pynvml.NVMLError):
                    pynvml.nvmlShutdown()

    def read(self, *, empty_cache: bool = False) -> NvmlReading:
        if not self._handles:
            return NvmlReading()
        if empty_cache:
            torch.cuda.empty_cache()
        nvml = self._nvml
        if not (memories := self._ask(nvml.nvmlDeviceGetMemoryInfo, self._handles)):
            return NvmlReading()
        total = sum(memory.used for memory in memories)
        lists = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses, self._handles)
        processes = [process for listed in lists for process in listed]
        if sizes := [process.usedGpuMemory for process in processes if process.pid == os.getpid()]:
            return NvmlReading(None if None in sizes else sum(sizes), total)
        # In a container, the driver lists no process, or this one under another id.
        holds_memory = any(self._chosen is None or n in self._chosen for n in gpus_in_use())
        return NvmlReading(None if holds_memory or not processes else 0, total, is_listed=False)

    def _ask(self, function: Callable[[Any], Any], gpus: Iterable[Any]) -> list[Any]:
        """A GPU that has fallen off the bus, or that we may not read, is left out."""
        answers = []
        for gpu in gpus:
            with suppress(self._nvml.NVMLError):
                answers.append(function(gpu))
        return answers

    def _find_handles(self) -> list[Any]:
        nvml, cuda = self._nvml, torch.cuda
        by_torch = self._chosen is not None and cuda.is_available()
        present = range(cuda.device_count() if by_torch else nvml.nvmlDeviceGetCount())
        indices = present if self._chosen is None else self._chosen
        if missing := [index for index in indices if index not in present]:
            raise ValueError(f"there is no GPU {missing[0]}; this machine has {len(present)}.")
        if not by_torch:
            return self._ask(nvml.nvmlDeviceGetHandleByIndex, indices)
        # CUDA_VISIBLE_DEVICES renumbers the GPUs for torch, but not for NVML.
        uuids = [cuda.get_device_properties(index).uuid for index in indices]
        return self._ask(nvml.nvmlDeviceGetHandleByUUID, (f"GPU-{uuid}" for uuid in uuids))


class GrowthMeter:
    """Measures ``rss`` and ``gpu_process``. If ``precise``, it first releases free memory."""

    def __init__(self, read_rss: Callable[[], int], *, precise: bool) -> None:
        self.nvml = NvmlReader()
        self._read_rss, self._precise = read_rss, precise
        self._interval = _PRECISE_INTERVAL if precise else _USUAL_INTERVAL
        self._next_sample = 0.0

    def begin_step(self) -> None:
        if self._precise:
            release_free_memory()
        self._gpu_at_start = self.nvml.read()
        self._latest = self._start = self._most = self._read_rss()

    def sample(self, *, now: bool = False) -> int:
        """The size of the process. It is read anew only ``now`` or once the interval has passed."""
        if now or perf_counter() >= self._next_sample:
            self._latest = self._read_rss()
            self._most = max(self._most, self._latest)
            self._next_sample = perf_counter() + self._interval
        return self._latest

    def growth(self) -> ProcessGrowth:
        rss = max(self._most, self._read_rss()) - self._start
        return ProcessGrowth(rss, _gpu_growth(self._gpu_at_start, self.nvml.read()))


def _gpu_growth(before: NvmlReading, after: NvmlReading) -> int | None:
    if not after.is_listed:
        # Whatever the GPUs have gained may be ours.
        return 0 if after.process == 0 and (after.total or 0) <= (before.total or 0) else None
    start = before.process if before.is_listed else 0
    return None if start is None or after.process is None else max(0, after.process - start)
