"""What single kernels allocate on a GPU. The sizes are worked out from torch's C++ source."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_torchmem import measure, simulate
from tests.support.sizes import F32, MiB

HALF, I64 = 2, 8
bf16, fp16, fp32, fp64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
FIRST, LAST = torch.contiguous_format, torch.channels_last


@pytest.fixture(autouse=True)
def gpu():
    with simulate():
        yield


def images(layout=FIRST, dtype=fp32):
    """1 MiB in fp32."""
    return torch.empty(4, 16, 64, 64, dtype=dtype, memory_format=layout, requires_grad=True)


def sequences():
    """1 MiB, with the channels last."""
    return torch.empty(4, 4096, 16).transpose(1, 2).requires_grad_()


def forward(compute, *inputs):
    """The bytes that it keeps, and the most that it holds."""
    with measure() as step:
        _result = compute(*inputs)
    return step.retained, step.peak - step.weights - step.buffers


def backward(output, inputs, gradient):
    with measure() as step:
        results = torch.autograd.grad(output, inputs, gradient)
    return step, results


@pytest.mark.parametrize(
    ("drop", "kept"),
    [
        (lambda x: functional.dropout(x, 0.5), MiB + MiB // F32),
        (lambda x: functional.dropout(x, 0.0), 0),
        (lambda x: functional.dropout(x, 1.0), MiB + F32),
        (lambda x: functional.dropout(x, 0.5, inplace=True), MiB),
        (lambda x: functional.dropout2d(x, 0.5), MiB + 4 * 16 * F32),
    ],
    ids=["fused", "nothing", "everything", "in place", "channels"],
)
def test_only_plain_dropout_is_fused(drop, kept):
    assert forward(drop, images().clone())[0] == kept


@pytest.mark.parametrize("compute", [functional.dropout, lambda x: x.log_softmax(-1)])
def test_a_transposed_gradient_comes_back_dense(compute):
    x = sequences()
    assert backward(compute(x), x, torch.empty_like(x))[1][0].is_contiguous()


def test_group_norm_keeps_a_copy_with_the_channels_first_before_torch_2_14():
    copy = MiB if torch.__version__ < "2.14" else 0
    assert forward(functional.group_norm, images(LAST), 2)[0] == MiB + copy + 2 * 4 * 2 * F32
    assert functional.group_norm(images(LAST), 2).is_contiguous()


@pytest.mark.parametrize(("affine", "copies"), [(True, 1), (False, 0)], ids=["cuDNN", "torch"])
def test_cudnns_batch_norm_keeps_a_dense_copy(affine, copies):
    kept, _ = forward(nn.BatchNorm1d(16, affine=affine), sequences())
    assert kept == (1 + copies) * MiB + 2 * 16 * F32


@pytest.mark.parametrize(("dtype", "kept"), [(fp32, MiB), (bf16, MiB // 2 + 2 * 16 * F32)])
def test_only_torchs_own_batch_norm_keeps_statistics_in_evaluation(dtype, kept):
    assert forward(nn.BatchNorm2d(16).eval(), images(dtype=dtype))[0] == kept


def test_cudnns_batch_norm_takes_its_gradient_in_the_inputs_layout():
    x = images(LAST)
    step, (gradient,) = backward(nn.BatchNorm2d(16)(x), x, images())
    assert step.peak == 2 * MiB
    assert gradient.is_contiguous(memory_format=LAST)


def test_rms_norm_is_not_fused_with_the_channels_last():
    def kept(layout):
        return forward(functional.rms_norm, images(layout, bf16), [64])[0]

    rows = 4 * 16 * 64 * F32
    assert kept(FIRST) == MiB // 2 + rows
    assert kept(LAST) == MiB // 2 + rows + MiB  # The input, widened.


def test_clipping_holds_partial_sums_for_the_largest_tensor():
    tensors = [torch.empty(2**30), *(torch.empty(1) for _ in range(15))]
    with measure() as step:
        torch.nn.utils.get_total_norm(tensors)
    rounding = 2 * 16 * 512  # Of the tensors and their norms.
    assert step.workspace == pytest.approx(16 * 2**30 // 2**16 * F32, abs=rounding)


@pytest.mark.parametrize(
    ("data", "weight", "dtype", "copied", "layout"),
    [
        (FIRST, FIRST, fp32, 0, FIRST),
        (LAST, LAST, fp32, 0, LAST),
        (FIRST, LAST, fp32, MiB, LAST),
        (LAST, FIRST, fp32, 16 * 16 * 9 * F32, LAST),
        (LAST, FIRST, fp64, 2 * MiB, FIRST),
    ],
)
def test_a_convolution_copies_into_one_layout(data, weight, dtype, copied, layout):
    x, w = images(data, dtype), torch.empty(16, 16, 3, 3, dtype=dtype, memory_format=weight)
    with measure() as step:
        result = functional.conv2d(x, w)
    assert (step.peak, step.workspace) == (result.nbytes, copied)
    assert result.is_contiguous(memory_format=layout)


def test_a_convolution_of_volumes_keeps_the_channels_last():
    x = torch.empty(1, 8, 4, 4, 4, memory_format=torch.channels_last_3d)
    assert nn.Conv3d(8, 8, 3)(x).is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize(("trained", "peak"), [(True, 3 * MiB + 16 * 16 * F32), (False, 2 * MiB)])
def test_only_the_weights_gradient_copies_a_convolutions_input(trained, peak):
    x, w = sequences(), torch.empty(16, 16, 1, requires_grad=trained)
    step, _ = backward(functional.conv1d(x, w), [x, w][: 1 + trained], sequences())
    assert step.peak + step.workspace == peak


def test_max_pooling_keeps_indices_and_copies_its_gradient():
    x = images(LAST)
    assert forward(functional.max_pool2d, x, 1)[0] == MiB + MiB // F32 * I64
    assert backward(functional.max_pool2d(x, 1), x, images())[0].peak == 2 * MiB


@pytest.mark.parametrize(("batch_first", "copied"), [(False, 0), (True, MiB)])
def test_cudnn_reads_sequences_with_time_first(batch_first, copied):
    layer, x = nn.RNN(256, 8, batch_first=batch_first).eval(), torch.empty(32, 32, 256)
    with torch.no_grad():
        kept, most = forward(layer, x, torch.empty(1, 32, 8))
    assert most - kept == copied


def test_a_recurrent_backward_pass_copies_the_input_and_the_gradient():
    layer = nn.RNN(256, 256, batch_first=True).requires_grad_(False)
    x, state = torch.empty(32, 32, 256, requires_grad=True), 32 * 256 * F32
    step, (gradient,) = backward(layer(x)[0], x, torch.empty_like(x))
    assert step.peak == 3 * MiB + state
    assert gradient.transpose(0, 1).is_contiguous()


@pytest.mark.parametrize(("bias", "times"), [(True, 1), (False, 2)])
def test_recurrent_gradients_share_a_buffer_unless_biases_are_missing(bias, times):
    layer = nn.LSTM(512, 512, bias=bias)
    loss = layer(torch.empty(1, 1, 512))[0].sum()
    with measure(layer) as step:
        loss.backward()
    assert step.gradients == step.weights
    assert step.peak + step.workspace == pytest.approx((1 + times) * step.weights, rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "autocast", "copies"), [(fp16, None, 0), (bf16, None, 3), (fp32, fp16, 3)]
)
def test_every_recurrent_call_copies_weights_that_are_not_ready(dtype, autocast, copies):
    layer, x = nn.RNN(1024, 1024).to(dtype), torch.empty(1, 1, 1024, dtype=dtype)
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        kept, _ = forward(lambda: [layer(x) for _ in range(3)])
    assert kept // (2 * 1024 * 1025 * HALF) == copies


def test_autocast_runs_recurrent_layers_in_fp16_even_for_bf16():
    with torch.autocast("cuda", bf16):
        assert nn.GRU(8, 8)(torch.empty(4, 8))[0].dtype is fp16


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "gates", "own"), [(nn.LSTMCell, 4, 4 + 2), (nn.GRUCell, 3, 5 + 1)]
)
def test_a_fused_cell_keeps_both_products_beside_its_results(kind, gates, own, bias):
    cell, x = kind(64, 256, bias), torch.empty(1024, 64)
    zeros = 1  # The first state.
    assert forward(cell, x)[0] == (2 * gates + own + zeros) * MiB
    with measure(cell) as step:
        cell(x)[0].sum().backward()
    assert step.gradients == step.weights
    assert step.flops_forward == 2 * 1024 * gates * 256 * (64 + 256)


def test_a_cell_refuses_a_state_of_another_batch():
    with pytest.raises(RuntimeError, match="batch size"):
        nn.GRUCell(8, 8)(torch.empty(4, 8), torch.empty(2, 8))


def test_softmax_backward_copies_a_transposed_product():
    x = torch.empty(512, 512, requires_grad=True)
    assert backward(x.softmax(-1), x, torch.empty(512, 512).T)[0].peak == 3 * MiB


@pytest.mark.parametrize(
    ("count", "by_frequency", "indices", "runs"),
    [
        (2560, False, 0, 0),
        (2560, True, 4 * 2560 + 2 * 128 + 384, 256 + 128),
        (3840, False, 3 * 3840 + 2 * 128 + 512, 384 + 128),
        # From torch 2.11, so many runs are added straight into an fp32 copy of the table.
        (5120, False, 3 * 5120 + 2 * 128 + 640, 128 if torch.__version__ >= "2.11" else 512 + 128),
    ],
)
def test_embedding_backward_sums_in_runs(count, by_frequency, indices, runs):
    table = torch.empty(128, 64, dtype=bf16, requires_grad=True)
    output = functional.embedding(
        torch.randint(128, [count]), table, scale_grad_by_freq=by_frequency
    )
    step, _ = backward(output, table, torch.empty_like(output))
    assert step.workspace == indices * I64 + runs * 64 * F32


@pytest.mark.parametrize(
    ("compute", "dtype", "copied"),
    [
        (torch.sum, bf16, 0),
        (torch.mean, fp16, 0),
        (torch.mean, torch.bool, MiB),
        (torch.cumsum, fp16, MiB),
    ],
)
def test_only_reductions_of_half_precision_widen_without_a_copy(compute, dtype, copied):
    kept, most = forward(lambda x: compute(x, 0, dtype=fp32), torch.empty(512, 512, dtype=dtype))
    assert most - kept == copied
