"""Streams, events, graphs and kernels that are compiled at run time."""

import pytest
import torch

from pytest_torchmem.virtual_gpu.library import take_unmodelled_calls

pytestmark = pytest.mark.cuda


def test_work_on_a_stream_is_over_at_once():
    stream = torch.cuda.Stream(priority=-1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream)
    end.record(stream)
    assert (stream.priority, stream.query(), end.query()) == (-1, True, True)
    assert start.elapsed_time(end) > 0


def test_a_graph_keeps_the_memory_of_every_stream_that_joined_it():
    graph, side, size = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 64 << 20
    take_unmodelled_calls()
    with torch.cuda.graph(graph):
        with torch.cuda.stream(side):
            assert not torch.cuda.is_current_stream_capturing()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert torch.cuda.is_current_stream_capturing()
            torch.empty(size, dtype=torch.uint8, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    with torch.cuda.stream(side):
        assert not torch.cuda.is_current_stream_capturing()
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    assert size in [one["total_size"] for one in segments if one["segment_pool_id"] == graph.pool()]
    assert take_unmodelled_calls() == ["cudaGraphInstantiate"]


def test_a_capture_cannot_wait_for_the_device():
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capturing"):
        torch.cuda.synchronize()


def test_a_jiterator_kernel_is_never_compiled():
    not_cuda = torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return ?; }")
    assert not_cuda(torch.ones(3, device="cuda")).shape == (3,)


def test_a_triton_kernel_launches_on_device_memory_only():
    triton = pytest.importorskip("triton")

    @triton.jit
    def nothing(pointer):
        pass

    take_unmodelled_calls()
    nothing[(1,)](torch.empty(4, device="cuda"))
    assert take_unmodelled_calls() == []
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        nothing[(1,)](torch.empty(4))
