"""Lets a test start with the caching allocator as a fresh process has it, whatever ran before."""

import gc
from collections import Counter

import torch

from pytest_torchmem.torch_compat import cuda_memory

_LARGEST_SMALL_REQUEST = 2**20


class FreshCache:
    """Empties the cache, and keeps a test out of the segments that cannot be released."""

    def __init__(self) -> None:
        self._fillers: list[int] = []
        self._surviving: Counter[str] = Counter()

    def release(self) -> None:
        while self._fillers:
            torch.cuda.caching_allocator_delete(self._fillers.pop())  # type: ignore[no-untyped-call]

    def reset(self, *, fill: bool) -> Counter[str]:
        """Returns what is still reserved on each device, as some tensor in it is alive.

        With ``fill``, the free blocks in those segments are allocated. Otherwise a test's tensors
        would use them, and it would reserve less after some tests than after others.
        """
        self.release()
        reserved: Counter[str] = Counter()
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return reserved
        cuda_memory.clear_cublas_workspaces()
        # A full collection is slow, so only if the last test has left tensors behind.
        if requested_bytes() != self._surviving:
            gc.collect()
            self._surviving = requested_bytes()
        torch.cuda.empty_cache()
        holes = []
        for segment in cuda_memory.snapshot()["segments"]:
            reserved[f"cuda:{segment['device']}"] += segment["total_size"]
            if fill and tuple(segment["segment_pool_id"]) == (0, 0):  # Not a CUDA graph's.
                holes += [
                    (b["size"], segment) for b in segment["blocks"] if b["state"] == "inactive"
                ]
        # Smallest first, so that best fit gives each request the block that it is meant for.
        for size, segment in sorted(holes, key=lambda hole: hole[0]):
            is_small = segment["segment_type"] == "small"
            while size > (0 if is_small else _LARGEST_SMALL_REQUEST):
                request = min(size, _LARGEST_SMALL_REQUEST) if is_small else size
                place = segment["device"], segment["stream"]
                self._fillers.append(torch.cuda.caching_allocator_alloc(request, *place))
                size -= request
        for index in range(torch.cuda.device_count()):
            torch.cuda.reset_peak_memory_stats(index)
        return reserved


def requested_bytes() -> Counter[str]:
    """What live tensors have asked for on each device, which does not depend on the cache."""
    sizes: Counter[str] = Counter()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for index in range(torch.cuda.device_count()):
            sizes[f"cuda:{index}"] = torch.cuda.memory_stats(index)["requested_bytes.all.current"]
    return +sizes
