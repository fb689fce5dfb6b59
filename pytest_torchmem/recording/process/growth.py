"""How far the process grows during a step, whether by tensors or by anything else."""

from collections.abc import Callable
from time import perf_counter

from pytest_torchmem.events import ProcessGrowth
from pytest_torchmem.recording.process.system_memory import NvmlReader, release_free_memory

# A sample costs some 20 microseconds, and in half a millisecond a line touches a few MiB at most.
_PRECISE_INTERVAL, _USUAL_INTERVAL = 0.0005, 0.004


class GrowthMeter:
    """Gives ``rss`` and ``gpu_process``. If ``precise``, a step has no free memory to reuse."""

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
        return ProcessGrowth(
            rss, None if before is None or after is None else max(0, after - before)
        )
