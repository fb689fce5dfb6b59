"""Finds what a program needs, by replaying its requests to torch's allocator under other limits.

``reserved`` does not say: torch keeps its cache for as long as there is room, and frees it when
there is none. Nor does ``allocated``, as the free parts of a segment in use cannot go back.
"""

from collections import defaultdict
from collections.abc import Callable

import torch

from pytest_torchmem.programs.allocator.trace import EMPTY_CACHE, Trace
from pytest_torchmem.torch_compat.profiler import ERRORS_ONLY, cpp_log_level
from pytest_torchmem.torch_compat.whole_program import raw_allocate, raw_free
from pytest_torchmem.virtual_gpu import library

_SMALLEST_SEGMENT = 2 * 2**20
_CHECK_EVERY = 256
_LARGEST = 2**48


class Replayer:
    """For the current device, once the program has ended or been stopped for good."""

    def __init__(self, device: int) -> None:
        # torch warns of each request that makes it free its cache.
        cpp_log_level().value = ERRORS_ONLY
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
        library.start_overdraft(0)
        self._device, self._held = device, library.most_charged(device)
        # Each stream has a cache of its own. So on new streams a replay finds an empty one,
        # whatever the program still holds.
        self._streams: dict[int, int] = defaultdict(library.new_stream)

    def most_reserved(self, trace: Trace, limit: int, *, to_the_end: bool = False) -> int | None:
        """It is over the ``limit`` if the trace does not fit, and ``None`` if torch refuses it."""
        library.start_overdraft(self._held + limit)
        sizes, streams = iter(trace.sizes), self._streams
        addresses: list[int] = []
        try:
            for action in trace.actions:
                if action >= 0:
                    addresses.append(raw_allocate(next(sizes), streams[action]))
                    if not (len(addresses) % _CHECK_EVERY or to_the_end) and self._most() > limit:
                        break
                elif action == EMPTY_CACHE:
                    torch.cuda.empty_cache()
                else:
                    index = EMPTY_CACHE - action - 1
                    raw_free(addresses[index])
                    addresses[index] = 0
            return self._most()
        except RuntimeError:
            return None
        finally:
            for address in filter(None, addresses):
                raw_free(address)
            torch.cuda.empty_cache()

    def fits(self, trace: Trace, limit: int) -> bool:
        return (most := self.most_reserved(trace, limit)) is not None and most <= limit

    def least_limit(self, trace: Trace, too_small: int, enough: int) -> int:
        """A limit under which the trace fits, while one segment less does not."""
        # Under a higher limit the cache is freed later, which may leave it more fragmented.
        while (most := self.most_reserved(trace, enough, to_the_end=True) or enough) > enough:
            too_small, enough = enough, most
        too_small -= too_small % _SMALLEST_SEGMENT
        while half := (enough - too_small) // 2 // _SMALLEST_SEGMENT * _SMALLEST_SEGMENT:
            reached = self.most_reserved(trace, too_small + half)
            if reached is not None and reached <= too_small + half:
                enough = reached
            else:
                too_small += half
            if enough <= too_small:
                break
        return enough

    def largest_number(self, trace_at: Callable[[int], Trace], limit: int, start: int) -> int:
        """A number whose predicted trace fits while the next one's does not, or 0.

        Fragmentation may give several, so this looks for the one nearest to ``start``.
        """
        fitting = too_large = start
        stride = 1
        if self.fits(trace_at(start), limit):
            while (too_large := start + stride) < _LARGEST and self.fits(
                trace_at(too_large), limit
            ):
                fitting, stride = too_large, 2 * stride
        else:
            while (fitting := max(0, start - stride)) and not self.fits(trace_at(fitting), limit):
                too_large, stride = fitting, 2 * stride
        while too_large - fitting > 1:
            middle = (fitting + too_large) // 2
            if self.fits(trace_at(middle), limit):
                fitting = middle
            else:
                too_large = middle
        return fitting

    def _most(self) -> int:
        return library.most_charged(self._device) - self._held
