"""Device memory: its limit, its addresses, and what it costs the host."""

import ctypes

import pytest
import torch

from tests.virtual_gpu.library.processes import GIB, run_on_gpu

pytestmark = pytest.mark.cuda

# For processes that need no torch, which takes seconds to import.
RUNTIME = """
import psutil
from ctypes import byref, c_size_t, c_void_p
cuda = ctypes.CDLL("libcuda.so.1")
def malloc(size):
    start = c_void_p()
    assert cuda.cudaMalloc(byref(start), c_size_t(size)) == 0
    return start
"""


def test_running_out_raises_torchs_error_and_the_device_goes_on():
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    most = torch.empty(free - free % (2 << 20), dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
    del most
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free
    assert torch.ones(2, device="cuda").tolist() == [1, 1]


def test_the_host_reads_and_writes_device_memory_at_its_address():
    tensor = torch.tensor([1, 2], dtype=torch.uint8).cuda()
    assert ctypes.string_at(tensor.data_ptr(), 2) == b"\1\2"
    ctypes.memset(tensor.data_ptr(), 7, 2)
    assert tensor.tolist() == [7, 7]


def test_pinned_memory_is_known_as_such():
    plain = torch.arange(4)
    pinned = plain.pin_memory()
    assert (plain.is_pinned(), pinned.is_pinned(), pinned[2:].is_pinned()) == (False, True, True)
    assert pinned.cuda(non_blocking=True).tolist() == [0, 1, 2, 3]
    torch.cuda.cudart().cudaHostRegister(plain.data_ptr(), plain.nbytes, 0)
    assert plain.is_pinned()
    torch.cuda.cudart().cudaHostUnregister(plain.data_ptr())
    assert not plain.is_pinned()


# Linux counts mappings under `ulimit -d` as it does under vm.overcommit_memory=2.
@pytest.mark.parametrize("limit", ["resource.RLIM_INFINITY", "4 * GIB"])
def test_a_70b_model_costs_the_host_nothing(limit):
    source = """
before = psutil.Process().memory_info().rss
weights = [malloc(GIB) for _ in range(140)]
for one in weights:
    assert cuda.cudaMemset(one, 1, c_size_t(GIB)) == 0
    assert cuda.cudaMemcpy(one, weights[0], c_size_t(GIB), 3) == 0
    assert cuda.cudaMemset(one, 1, c_size_t(8)) == 0
assert ctypes.string_at(weights[-1], 9) == bytes([1] * 8 + [0])
assert psutil.Process().memory_info().rss - before < 8 * MIB
assert len(bytearray(64 * MIB))
"""
    before = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({limit},) * 2)"
    run_on_gpu(RUNTIME + source, before=before)


def test_the_hosts_limit_does_not_pass_for_the_gpus():
    source = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (8 * GIB,) * 2)
cuda.cudaGetErrorString.restype = ctypes.c_char_p
print(cuda.cudaGetErrorString(cuda.cudaMalloc(byref(c_void_p()), c_size_t(16 * GIB))))
"""
    assert "ulimit -v" in run_on_gpu(RUNTIME + source)


def test_a_younger_block_always_has_the_lower_address():
    source = """
blocks = [malloc(size * MIB) for size in (20, 2, 64, 2)]
cuda.cudaFree(blocks.pop(2))
blocks += [malloc(2 * MIB), malloc(20 * MIB)]
addresses = [one.value for one in blocks]
assert addresses == sorted(addresses, reverse=True)
print(addresses)
"""
    assert run_on_gpu(RUNTIME + source) == run_on_gpu(RUNTIME + source)


def test_copies_stop_at_the_limit_and_at_the_end_of_a_block():
    source = """
block = malloc(16)
set_copy_limit(4)
assert cuda.cudaMemcpy(block, b"abcd", c_size_t(4), 1) == 0
assert cuda.cudaMemcpy(block, b"vwxyz", c_size_t(5), 1) == 0
assert ctypes.string_at(block, 4) == b"abcd"
assert cuda.cudaMemcpy(c_void_p(block.value + 13), b"abcd", c_size_t(4), 1) == 1
"""
    run_on_gpu(RUNTIME + source)


def test_threads_and_forked_children_keep_the_books():
    source = """
from concurrent.futures import ThreadPoolExecutor
kept = malloc(GIB)
with ThreadPoolExecutor(4) as pool:
    churn = [pool.submit(lambda: [cuda.cudaFree(malloc(MIB)) for _ in range(2000)]) for _ in "1234"]
    for _ in range(10):
        if (child := os.fork()) == 0:
            ctypes.memset(kept, 1, 1)
            os._exit(cuda.cudaFree(kept))
        assert os.waitpid(child, 0)[1] == 0
assert not any(status for one in churn for status in one.result())
free = c_size_t()
cuda.cudaMemGetInfo(byref(free), byref(c_size_t()))
assert (free.value, ctypes.string_at(kept, 1)) == (TOTAL - CONTEXT - GIB, bytes(1))
"""
    run_on_gpu(RUNTIME + source)


def test_expandable_segments_grow_and_shrink_by_pages():
    run_on_gpu(
        """
        import torch
        def allocate(size):
            return torch.empty(size, dtype=torch.uint8, device="cuda")

        first, second = allocate(30 * MIB), allocate(30 * MIB)
        assert torch.cuda.memory_reserved() == 3 * 20 * MIB
        second[-2:].copy_(torch.tensor([1, 2], dtype=torch.uint8))
        del first
        torch.cuda.empty_cache()
        assert second[-2:].tolist() == [1, 2]
        assert torch.cuda.mem_get_info()[0] == TOTAL - CONTEXT - 2 * 20 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            allocate(TOTAL)
        assert torch.cuda.mem_get_info()[0] == TOTAL - CONTEXT - 2 * 20 * MIB
        assert take_unmodelled_calls() == []
        """,
        capability=(9, 0),
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )
