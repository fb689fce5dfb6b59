"""The memory of the process, as the operating system and the GPU driver see it."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import psutil
import torch

from pytest_torchmem.recording.devices.cuda import gpus_in_use

_process = cache(psutil.Process)


def rss() -> int:
    return int(_process(os.getpid()).memory_info().rss)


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
