"""The replay of CUDA's caching allocator."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_torchmem.simulation.memory.caching_allocator import CachingAllocator
from tests.support.sizes import MiB


@pytest.mark.parametrize(
    ("requested", "block", "segment"),
    [
        (1, 512, 2 * MiB),
        (MiB, MiB, 2 * MiB),
        (MiB + 1, MiB + 512, 20 * MiB),
        (10 * MiB - 512, 10 * MiB - 512, 20 * MiB),
        (10 * MiB + 512, 10 * MiB + 512, 12 * MiB),
        (11 * MiB, 12 * MiB, 12 * MiB),  # The last MiB is too little to split off.
    ],
)
def test_sizes(requested, block, segment):
    allocator = CachingAllocator(None)
    allocator.allocate(requested)
    assert (allocator.allocated, allocator.reserved) == (block, segment)


def test_the_best_fit_is_taken_and_neighbours_merge():
    allocator = CachingAllocator(None)
    first, second, third, fourth = (allocator.allocate(size * MiB) for size in (8, 2, 4, 6))
    allocator.free(first)
    allocator.free(third)
    again = allocator.allocate(3 * MiB)
    assert (again.address, again.size) == (10 * MiB, 4 * MiB)
    for block in (again, second, fourth):
        allocator.free(block)
    assert (allocator.allocate(20 * MiB).address, allocator.reserved) == (0, 20 * MiB)


def test_cached_segments_go_back_before_it_gives_up():
    allocator = CachingAllocator(100 * MiB)
    allocator.free(allocator.allocate(60 * MiB))
    allocator.allocate(80 * MiB)
    assert (allocator.reserved, allocator.is_overfull) == (80 * MiB, False)
    allocator.allocate(30 * MiB)
    assert (allocator.reserved, allocator.is_overfull) == (110 * MiB, True)


@given(st.lists(st.tuples(st.integers(1, 30 * MiB), st.booleans()), max_size=40))
def test_blocks_never_overlap_and_all_memory_comes_back(requests):
    allocator, live = CachingAllocator(None), []
    for size, frees in requests:
        live.append(allocator.allocate(size))
        assert live[-1].size >= size
        if frees:
            allocator.free(live.pop(size % len(live)))
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(first[1] <= second[0] for first, second in pairwise(spans))
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved) == (0, 0)
