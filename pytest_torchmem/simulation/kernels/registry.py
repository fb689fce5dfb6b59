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
    encoder,
    indexing,
    layouts,
    matmul,
    normalization,
    recurrent,
    reduction,
    rnn_cells,
    sorting,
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
        "_scaled_dot_product_flash_attention_backward",
        copies=attention.flash_backward_copies,
        workspace=attention.flash_backward_workspace,
    ),
    Kernel(
        "_scaled_dot_product_cudnn_attention_backward",
        copies=attention.backward_copies,
        workspace=attention.flash_backward_workspace,
    ),
    Kernel(
        "_scaled_dot_product_efficient_attention_backward",
        copies=attention.backward_copies,
        workspace=attention.backward_workspace,
    ),
    Kernel("_transformer_encoder_layer_fwd", inside=encoder.layer),
    Kernel("_native_multi_head_attention", inside=encoder.attention),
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
        scratch=reduction.convolution_bias_scratch,
    ),
    Kernel("conv1d conv2d conv3d _convolution cudnn_convolution", autocast="lower"),
    Kernel("conv_transpose1d conv_transpose2d conv_transpose3d", autocast="lower"),
    Kernel("cudnn_convolution_transpose", autocast="lower"),
    Kernel("conv_tbc", autocast="lower", decomposes=True),
    Kernel("max_pool2d_with_indices", cuda_copies=convolution.max_pool_copies),
    Kernel("max_pool2d_with_indices_backward", cuda_copies=convolution.max_pool_backward_copies),
    Kernel("avg_pool2d _adaptive_avg_pool2d", cuda_copies=convolution.max_pool_copies),
    Kernel("upsample_nearest2d _upsample_nearest_exact2d", cuda_copies=convolution.nearest_copies),
    Kernel(
        "upsample_nearest2d_backward _upsample_nearest_exact2d_backward "
        "upsample_bilinear2d_backward",
        cuda_copies=convolution.nearest_backward_copies,
    ),
    Kernel(
        "upsample_nearest1d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact3d "
        "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        cuda_copies=convolution.resize_copies,
    ),
    Kernel(
        "upsample_nearest1d_backward upsample_nearest3d_backward upsample_linear1d_backward "
        "_upsample_nearest_exact1d_backward _upsample_nearest_exact3d_backward "
        "upsample_trilinear3d_backward "
        "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward",
        cuda_copies=convolution.resize_backward_copies,
    ),
    Kernel("upsample_bicubic2d_backward", cuda_copies=copies_of_first(1)),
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
    Kernel(
        "native_group_norm",
        results=normalization.group_norm_results,
        cuda_copies=copies_of_first(1),
        scratch=normalization.group_norm_scratch,
    ),
    Kernel(
        "native_group_norm_backward",
        results=normalization.group_norm_backward_results,
        cuda_copies=copies_of_first(2),
        scratch=normalization.group_norm_backward_scratch,
    ),
    Kernel("rms_norm", compose=normalization.rms_norm),
    Kernel(
        "native_layer_norm", results=normalization.layer_norm_results, copies=copies_of_first(1)
    ),
    Kernel(
        "native_layer_norm_backward",
        copies=copies_of_first(2),
        scratch=normalization.layer_norm_backward_scratch,
    ),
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
    Kernel("nll_loss_backward", cuda_copies=copies_of_first(2)),
    # Reductions
    Kernel(
        "sum prod",
        casts_input=True,
        widens_in_kernel=True,
        scratch=reduction.scratch,
        autocast="fp32_result",
    ),
    Kernel("mean nansum", casts_input=True, widens_in_kernel=True, scratch=reduction.scratch),
    Kernel(
        "cumsum cumprod", casts_input=True, cuda_copies=copies_of_first(1), autocast="fp32_result"
    ),
    Kernel("cumprod_backward", compose=indexing.cumprod_backward),
    Kernel("linalg_vector_norm", scratch=reduction.scratch, autocast="fp32_result"),
    Kernel("linalg_matrix_norm", autocast="fp32_result"),
    Kernel("amax amin all any", scratch=reduction.extreme_scratch),
    Kernel("argmax argmin", scratch=reduction.position_scratch),
    Kernel("max min var std var_mean std_mean", scratch=reduction.wide_scratch),
    Kernel("logsumexp dist", decomposes=True),
    Kernel("_cdist_forward", cuda_copies=copies_of_first(2)),
    Kernel("_cdist_backward", scratch=reduction.cdist_backward_scratch),
    Kernel("_foreach_norm", workspace=reduction.foreach_norm_workspace),
    Kernel(
        "embedding_dense_backward",
        copies=copies_of_first(1),
        scratch=reduction.embedding_backward_scratch,
    ),
    # Sorting and sampling
    Kernel("sort", scratch=sorting.sort_scratch),
    Kernel("topk", cuda_copies=copies_of_first(1), scratch=sorting.topk_scratch),
    Kernel("multinomial", scratch=sorting.multinomial_scratch),
    Kernel("isin", scratch=sorting.isin_scratch),
    # Elementwise and indexing
    Kernel("add scatter index_add put masked_fill", in_place_in_backward=True),
    Kernel("scatter_add", in_place_in_backward=True, autocast="widest"),
    Kernel(
        "index_put", in_place_in_backward=True, scratch=sorting.index_put_scratch, autocast="widest"
    ),
    Kernel("index_put_ _index_put_impl_", scratch=sorting.index_put_scratch),
    Kernel("index", cuda_copies=indexing.index_copies),
    Kernel("roll", results=indexing.roll_results, cuda_copies=indexing.roll_copies),
    Kernel("one_hot", compose=indexing.one_hot),
    Kernel("masked_scatter masked_scatter_", workspace=indexing.masked_scatter_workspace),
    Kernel("isclose", compose=indexing.isclose),
    Kernel("isinf", decomposes=True),
    Kernel("addcdiv addcmul atan2 grid_sampler", autocast="widest"),
]

KERNELS = {f"aten::{name}": kernel for kernel in _ENTRIES for name in kernel.names.split()}
"""By qualified name, such as ``aten::mm``."""
_DEFAULT = Kernel("")
assert len(KERNELS) == sum(len(k.names.split()) for k in _ENTRIES), "an operator has two entries."


def kernel_of(name: str) -> Kernel:
    return KERNELS.get(name, _DEFAULT)
