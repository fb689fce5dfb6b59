"""The registry of operators: one entry holds all that the simulation knows about one.

The facts are from torch's sources under aten/src/ATen/native. docs/contributing.md shows how to add
an entry, and `Kernel` explains each field.
"""

from functools import partial

from pytest_torchmem import notes
from pytest_torchmem.simulation.kernels import (
    activation,
    attention,
    convolution,
    layouts,
    matmul,
    normalization,
    recurrent,
    reduction,
    rnn_cells,
)
from pytest_torchmem.simulation.kernels.kernel import Kernel
from pytest_torchmem.simulation.kernels.layouts import copies_of_first

_ENTRIES = [
    # Matrix products
    Kernel("mm bmm", uses_cublas=True, autocast="lower", copies=layouts.matmul_copies),
    Kernel("addmm baddbmm", uses_cublas=True, autocast="lower", copies=layouts.addmm_copies),
    Kernel("mv addmv addbmm", uses_cublas=True, autocast="lower"),
    Kernel("dot vdot", uses_cublas=True, autocast="widest"),
    Kernel("addmm_ addmv_ addbmm_ baddbmm_", uses_cublas=True),
    Kernel("_grouped_mm", shape_rule=matmul.grouped_results, uses_cublas=True),
    Kernel("linear", autocast="lower", adds_in_place=True),
    Kernel("matmul addr einsum chain_matmul linalg_multi_dot linalg_vecdot", autocast="lower"),
    Kernel("bilinear cross tensordot", autocast="widest"),
    Kernel("_trilinear _euclidean_dist affine_grid_generator", decomposes=True),
    # Attention
    Kernel("scaled_dot_product_attention", compose=attention.compose, autocast="lower"),
    Kernel("_scaled_dot_product_attention_math", adds_in_place=True),
    Kernel("_scaled_dot_product_flash_attention", autocast="lower"),
    Kernel(
        "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward",
        copies=attention.backward_copies,
        workspace=attention.flash_backward_workspace,
    ),
    Kernel(
        "_scaled_dot_product_efficient_attention_backward",
        copies=attention.backward_copies,
        workspace=attention.backward_workspace,
    ),
    # Convolution and pooling
    Kernel(
        "convolution",
        results=convolution.results,
        copies=lambda data, *_: layouts.image_copies(data),
        cuda_copies=convolution.copies,
        autocast="lower",
    ),
    Kernel(
        "convolution_backward",
        results=convolution.backward_results,
        copies=lambda gradient, data, *_: layouts.image_copies(gradient, data),
        cuda_copies=convolution.backward_copies,
    ),
    Kernel("conv1d conv2d conv3d _convolution cudnn_convolution", autocast="lower"),
    Kernel("conv_transpose1d conv_transpose2d conv_transpose3d", autocast="lower"),
    Kernel("cudnn_convolution_transpose", autocast="lower"),
    Kernel("conv_tbc", autocast="lower", decomposes=True),
    Kernel("max_pool2d_with_indices", cuda_copies=convolution.max_pool_copies),
    Kernel("max_pool2d_with_indices_backward", cuda_copies=convolution.max_pool_backward_copies),
    Kernel("col2im", shrinks_result=True),
    # Normalization
    Kernel("batch_norm", compose=normalization.batch_norm),
    Kernel("native_batch_norm", results=normalization.batch_norm_results),
    Kernel(
        "native_batch_norm_backward",
        results=normalization.batch_norm_backward_results,
        cuda_copies=normalization.batch_norm_backward_copies,
    ),
    Kernel("group_norm", compose=normalization.group_norm),
    Kernel("rms_norm", compose=normalization.rms_norm),
    Kernel(
        "native_layer_norm", results=normalization.layer_norm_results, copies=copies_of_first(1)
    ),
    Kernel("native_layer_norm_backward", copies=copies_of_first(2)),
    # Activations and dropout
    Kernel("softmax", compose=activation.softmax, overload="int", autocast="fp32_result"),
    Kernel("log_softmax", compose=activation.log_softmax, overload="int", autocast="fp32_result"),
    Kernel("_softmax _log_softmax", results=activation.softmax_results, copies=copies_of_first(1)),
    Kernel(
        "_softmax_backward_data",
        copies=copies_of_first(2),
        cuda_copies=activation.softmax_backward_copies,
    ),
    Kernel(
        "_log_softmax_backward_data",
        results=activation.log_softmax_backward_results,
        copies=copies_of_first(2),
    ),
    Kernel("_safe_softmax", decomposes=True),
    Kernel("log_sigmoid_forward", results=activation.log_sigmoid_results),
    Kernel("prelu", autocast="lower"),
    Kernel("dropout", compose=activation.dropout),
    Kernel("native_dropout_backward", results=activation.dropout_backward_results),
    # Recurrent layers
    Kernel("rnn_relu", compose=partial(recurrent.compose, 0), overload="input"),
    Kernel("rnn_tanh", compose=partial(recurrent.compose, 1), overload="input"),
    Kernel("lstm", compose=partial(recurrent.compose, 2), overload="input"),
    Kernel("gru", compose=partial(recurrent.compose, 3), overload="input"),
    Kernel(
        "_cudnn_rnn",
        results=recurrent.results,
        cuda_copies=recurrent.copies,
        autocast="fp16",  # Even if bf16 was asked for. Every call casts the weights anew.
        note=notes.CUDNN_RNN,
    ),
    Kernel(
        "_cudnn_rnn_backward",
        results=recurrent.backward_results,
        cuda_copies=recurrent.backward_copies,
        workspace=recurrent.backward_workspace,
    ),
    Kernel("mkldnn_rnn_layer", note=notes.ONEDNN_RNN),
    Kernel("lstm_cell", compose=rnn_cells.lstm, autocast="lower"),
    Kernel("gru_cell", compose=rnn_cells.gru, autocast="lower"),
    Kernel("rnn_tanh_cell rnn_relu_cell miopen_rnn", autocast="lower"),
    Kernel("_thnn_fused_lstm_cell", results=rnn_cells.lstm_results, autocast="lower"),
    Kernel("_thnn_fused_gru_cell", results=rnn_cells.gru_results, autocast="lower"),
    Kernel("_thnn_fused_gru_cell_backward", results=rnn_cells.gru_backward_results),
    # Losses
    Kernel("mse_loss smooth_l1_loss", allocates_unreduced=True, shrinks_result=True),
    Kernel("huber_loss", allocates_unreduced=True),
    Kernel("soft_margin_loss", shrinks_result=True),
    Kernel("binary_cross_entropy", shrinks_result=True, autocast="error"),
    Kernel("binary_cross_entropy_with_logits", decomposes=True),
    Kernel("nll_loss_forward", copies=copies_of_first(1)),
    # Reductions
    Kernel("sum prod", casts_input=True, widens_in_kernel=True, autocast="fp32_result"),
    Kernel("mean nansum", casts_input=True, widens_in_kernel=True),
    Kernel("cumsum cumprod", casts_input=True, autocast="fp32_result"),
    Kernel("linalg_vector_norm linalg_matrix_norm", autocast="fp32_result"),
    Kernel("logsumexp", decomposes=True),
    Kernel("_foreach_norm", workspace=reduction.foreach_norm_workspace),
    Kernel(
        "embedding_dense_backward",
        copies=copies_of_first(1),
        workspace=reduction.embedding_backward_workspace,
    ),
    # Elementwise and indexing
    Kernel("add scatter index_add put", in_place_in_backward=True),
    Kernel("scatter_add index_put", in_place_in_backward=True, autocast="widest"),
    Kernel("addcdiv addcmul atan2 grid_sampler", autocast="widest"),
]

KERNELS = {f"aten::{name}": kernel for kernel in _ENTRIES for name in kernel.names.split()}
"""By qualified name, such as ``aten::mm``."""
_DEFAULT = Kernel("")
assert len(KERNELS) == sum(len(k.names.split()) for k in _ENTRIES), "an operator has two entries."


def kernel_of(name: str) -> Kernel:
    return KERNELS.get(name, _DEFAULT)
