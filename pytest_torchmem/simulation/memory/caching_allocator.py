"""A replay of CUDA's caching allocator, with its default settings and one stream.

The constants and their names are those of torch's c10/core/AllocatorConfig.h.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

_MiB = 2**20
_MIN_BLOCK = 512
_SMALL_SIZE, _SMALL_BUFFER = _MiB, 2 * _MiB
_MIN_LARGE_ALLOC, _LARGE_BUFFER, _ROUND_LARGE = 10 * _MiB, 20 * _MiB, 2 * _MiB


@dataclass(eq=False, slots=True)
class Block:
    """A part of a segment, linked to its neighbours."""

    address: int
    size: int
    is_small: bool
    is_free: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class CachingAllocator:
    """Best fit from a pool of small blocks and a pool of large ones, as in torch."""

    def __init__(self, limit: int | None) -> None:
        """It goes on past the ``limit``, so that we learn how much a step needs."""
        self._limit = limit
        self._pools: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}
        self._next_address = 0
        self.allocated = self.reserved = 0

    @property
    def is_overfull(self) -> bool:
        return self._limit is not None and self.reserved > self._limit

    def allocate(self, requested: int) -> Block:
        size = round_up(requested, _MIN_BLOCK)
        is_small = size <= _SMALL_SIZE
        pool = self._pools[is_small]
        best = bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(size, is_small)
        spare = block.size - size
        if spare >= _MIN_BLOCK if is_small else spare > _SMALL_SIZE:
            rest = Block(block.address + size, spare, is_small, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._cache(rest)
        block.is_free = False
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if (before := block.before) and before.is_free:
            self._uncache(before)
            block = _merged(before, block)
        if (after := block.after) and after.is_free:
            self._uncache(after)
            block = _merged(block, after)
        self._cache(block)

    def empty_cache(self) -> None:
        """Only a segment that is free as a whole can go back to the driver."""
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, block in pool if _is_whole(block))
            pool[:] = [entry for entry in pool if not _is_whole(entry[2])]

    def _new_segment(self, size: int, is_small: bool) -> Block:
        if size < _MIN_LARGE_ALLOC:
            size = _SMALL_BUFFER if is_small else _LARGE_BUFFER
        size = round_up(size, _ROUND_LARGE)
        if self._limit is not None and self.reserved + size > self._limit:
            self.empty_cache()
        self.reserved += size
        self._next_address += size
        return Block(self._next_address - size, size, is_small)

    def _cache(self, block: Block) -> None:
        block.is_free = True
        insort(self._pools[block.is_small], (block.size, block.address, block))

    def _uncache(self, block: Block) -> None:
        pool = self._pools[block.is_small]
        del pool[bisect_left(pool, (block.size, block.address))]


def _merged(first: Block, second: Block) -> Block:
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first


def _is_whole(block: Block) -> bool:
    return block.before is None and block.after is None
