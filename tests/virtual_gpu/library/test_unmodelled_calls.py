"""Every call whose memory we cannot know is named, each time that it runs."""

import ctypes

import pytest
import torch
from torch import nn

from pytest_torchmem.virtual_gpu import library
from pytest_torchmem.virtual_gpu.library import take_unmodelled_calls
from tests.virtual_gpu.library.processes import run_on_gpu

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def nothing_reported():
    take_unmodelled_calls()


@pytest.mark.parametrize("benchmark", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.Conv2d(4, 4, 3), (2, 4, 8, 8), [library.CONVOLUTION]),
        (nn.ConvTranspose3d(4, 4, 3), (2, 4, 5, 5, 5), [library.CONVOLUTION]),
        (nn.BatchNorm2d(4), (2, 4, 8, 8), [library.BATCH_NORM]),
        (nn.GRU(4, 8), (5, 2, 4), [library.RNN]),
        (nn.TransformerEncoderLayer(16, 2), (5, 2, 16), []),
    ],
    ids=lambda value: type(value).__name__,
)
def test_forward_and_backward_are_reported_each_time(
    monkeypatch, benchmark, layer, shape, expected
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    layer.cuda()
    for _ in range(2):
        output = layer(torch.randn(shape, device="cuda"))[0]
        assert take_unmodelled_calls() == expected
        output.sum().backward()
        assert take_unmodelled_calls() == expected


@pytest.mark.parametrize("capability", [(9, 0), (10, 0)])
def test_cudnn_attention_writes_out_no_scores(capability):
    run_on_gpu(
        """
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        query = torch.empty(2, 8, 4096, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for options in {}, {}, {"is_causal": True}, {"dropout_p": 0.5}:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                output = torch.nn.functional.scaled_dot_product_attention(*[query] * 3, **options)
            assert take_unmodelled_calls() == [ATTENTION]
            output.sum().backward()
            assert take_unmodelled_calls() == [ATTENTION]
        assert torch.cuda.max_memory_allocated() < 2 * 8 * 4096 * 4096 * 2 / 4
        """,
        capability=capability,
    )


@pytest.mark.parametrize(
    "layer",
    [
        nn.RNN(5, 7, 3),
        nn.GRU(5, 7, 2, bidirectional=True),
        nn.LSTM(5, 7, 2, bidirectional=True, proj_size=3).half(),
    ],
    ids=repr,
)
def test_recurrent_weights_are_packed_into_one_buffer_without_gaps(layer):
    before = [one.tolist() for one in layer.parameters()]
    weights = list(layer.cuda().parameters())
    assert [one.tolist() for one in weights] == before
    assert len({one.untyped_storage().data_ptr() for one in weights}) == 1
    assert weights[0].untyped_storage().nbytes() == sum(one.nbytes for one in weights)


def test_a_recurrent_layer_keeps_a_reserve_only_for_backward():
    layer, data = nn.LSTM(64, 64, 2).cuda(), torch.zeros(32, 8, 64, device="cuda")
    held = []
    for training in (False, True):
        before = torch.cuda.memory_allocated()
        with torch.set_grad_enabled(training):
            output = layer.train(training)(data)
        held.append(torch.cuda.memory_allocated() - before)
        del output
    initial_states = 2 * (2 * 8 * 64 * 4)
    assert held[1] - held[0] == initial_states + 2 * (4 + 2) * 32 * 8 * 64 * 4


@pytest.mark.parametrize(
    ("function", "prefix"), [(torch.fft.fft, "cufft"), (torch.linalg.eigh, "cusolver")]
)
def test_other_workspaces_are_reported_each_time(function, prefix):
    for _ in range(2):
        function(torch.eye(64, device="cuda"))
        calls = take_unmodelled_calls()
        assert calls
        assert all(name.startswith(prefix) for name in calls)


def test_a_size_that_only_the_real_library_knows_is_still_written():
    size = ctypes.c_int(12345)
    ctypes.CDLL("libcuda.so.1").cusolverDnSgetrf_bufferSize(None, 8, 8, None, 8, ctypes.byref(size))
    assert (size.value, take_unmodelled_calls()) == (0, ["cusolverDnSgetrf_bufferSize"])


def test_an_unknown_call_fails_by_name():
    with pytest.raises(RuntimeError, match="the virtual GPU does not support cudaIpcGetMemHandle"):
        torch.ones(4, device="cuda").untyped_storage()._share_cuda_()
    assert take_unmodelled_calls() == ["cudaIpcGetMemHandle"]
    assert torch.ones(2, device="cuda").tolist() == [1, 1]
