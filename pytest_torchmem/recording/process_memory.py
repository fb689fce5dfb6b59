"""The memory of the process, as the operating system and the GPU driver see it."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Sequence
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
    """Bytes in use on the GPUs. Both are ``None`` without a driver or a GPU."""

    process: int | None = None
    """Also ``None`` if the driver does not say, as in containers, on WDDM and on WSL2."""
    total: int | None = None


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
        if self._handles:
            if empty_cache:
                torch.cuda.empty_cache()
            with suppress(self._nvml.NVMLError):
                total = sum(self._nvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in self._handles)
                return NvmlReading(self._used_by_process(), total)
        return NvmlReading()

    def _used_by_process(self) -> int | None:
        try:
            sizes = [
                entry.usedGpuMemory
                for handle in self._handles
                for entry in self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
                if entry.pid == os.getpid()
            ]
        except self._nvml.NVMLError:
            return None
        # In a container, the driver lists this process under another id.
        holds_memory = any(self._chosen is None or n in self._chosen for n in gpus_in_use())
        return None if None in sizes or (holds_memory and not sizes) else sum(sizes)

    def _find_handles(self) -> list[Any]:
        nvml, cuda = self._nvml, torch.cuda
        by_torch = self._chosen is not None and cuda.is_available()
        present = range(cuda.device_count() if by_torch else nvml.nvmlDeviceGetCount())
        indices = present if self._chosen is None else self._chosen
        if missing := [index for index in indices if index not in present]:
            raise ValueError(f"there is no GPU {missing[0]}; this machine has {len(present)}.")
        if not by_torch:
            return [nvml.nvmlDeviceGetHandleByIndex(index) for index in indices]
        # CUDA_VISIBLE_DEVICES renumbers the GPUs for torch, but not for NVML.
        uuids = [cuda.get_device_properties(index).uuid for index in indices]
        return [nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]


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
        self._gpu_at_start = self.nvml.read().process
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
        before, after = self._gpu_at_start, self.nvml.read().process
        gpu = None if before is None or after is None else max(0, after - before)
        return ProcessGrowth(rss, gpu)
