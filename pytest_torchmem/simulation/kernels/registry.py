"""The registry of operators: one entry holds all that the simulation knows about one.

The facts are from torch's sources under aten/src/ATen/native. docs/contributing.md shows how to add
an entry, and `Kernel` explains each field.
"""

from functools import partial

import torch

from pytest_torchmem import notes
from pytest_torchmem.simulation.kernels import (
    activation,
    attention,
    convolution,
    layouts,
    normalization,
    recurrent,
    reduction,
    rnn_cells,
)
from pytest_torchmem.simulation.kernels.kernel import Kernel
from pytest_torchmem.simulation.kernels.layouts import dense_copies_of_first

KERNELS: dict[str, Kernel] = {}
"""By qualified name, such as ``aten::mm``."""
_DEFAULT = Kernel()


def kernel_of(name: str) -> Kernel:
    return KERNELS.get(name, _DEFAULT)


def _register(names: str, kernel: Kernel) -> None:
    for name in names.split():
        assert f"aten::{name}" not in KERNELS, f"{name} has an entry already: add to that one."
        KERNELS[f"aten::{name}"] = kernel


# Matrix products
_register("mm bmm", Kernel(uses_cublas=True, autocast="lower", copies=layouts.matmul_copies))
_register("addmm baddbmm", Kernel(uses_cublas=True, autocast="lower", copies=layouts.addmm_copies))
_register("mv addmv addbmm", Kernel(uses_cublas=True, autocast="lower"))
_register("dot vdot", Kernel(uses_cublas=True, autocast="widest"))
_register("addmm_ addmv_ addbmm_ baddbmm_", Kernel(uses_cublas=True))
_register("linear", Kernel(autocast="lower", adds_in_place=True))
_register(
    "matmul addr einsum chain_matmul linalg_multi_dot linalg_vecdot", Kernel(autocast="lower")
)
_register("bilinear cross tensordot", Kernel(autocast="widest"))
_register("_trilinear _euclidean_dist affine_grid_generator", Kernel(decomposes=True))

# Attention
_register("scaled_dot_product_attention", Kernel(compose=attention.compose, autocast="lower"))
_register("_scaled_dot_product_attention_math", Kernel(adds_in_place=True))
_register("_scaled_dot_product_flash_attention", Kernel(autocast="lower"))
_register(
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward",
    Kernel(copies=attention.backward_copies, workspace=attention.flash_backward_workspace),
)
_register(
    "_scaled_dot_product_efficient_attention_backward",
    Kernel(copies=attention.backward_copies, workspace=attention.backward_workspace),
)

# Convolution and pooling
_register(
    "convolution",
    Kernel(
        results=convolution.results,
        copies=lambda data, *_: layouts.image_copies(data),
        cuda_copies=convolution.copies,
        autocast="lower",
    ),
)
_register(
    "convolution_backward",
    Kernel(
        results=convolution.backward_results,
        copies=lambda gradient, data, *_: layouts.image_copies(gradient, data),
        cuda_copies=convolution.backward_copies,
    ),
)
_register("conv1d conv2d conv3d _convolution cudnn_convolution", Kernel(autocast="lower"))
_register("conv_transpose1d conv_transpose2d conv_transpose3d", Kernel(autocast="lower"))
_register("cudnn_convolution_transpose", Kernel(autocast="lower"))
_register("conv_tbc", Kernel(autocast="lower", decomposes=True))
_register("max_pool2d_with_indices", Kernel(cuda_copies=convolution.max_pool_copies))
_register(
    "max_pool2d_with_indices_backward", Kernel(cuda_copies=convolution.max_pool_backward_copies)
)
_register("col2im", Kernel(shrinks_result=True))

# Normalization
_register("batch_norm", Kernel(compose=normalization.batch_norm))
_register("native_batch_norm", Kernel(results=normalization.batch_norm_results))
_register(
    "native_batch_norm_backward",
    Kernel(
        results=normalization.batch_norm_backward_results,
        cuda_copies=normalization.batch_norm_backward_copies,
    ),
)
_register("group_norm", Kernel(compose=normalization.group_norm))
_register("rms_norm", Kernel(compose=normalization.rms_norm))
_register(
    "native_layer_norm",
    Kernel(results=normalization.layer_norm_results, copies=dense_copies_of_first(1)),
)
_register("native_layer_norm_backward", Kernel(copies=dense_copies_of_first(2)))

# Activations and dropout
for _name in ("softmax", "log_softmax"):
    _compose = partial(activation.softmax, getattr(torch.ops.aten, f"_{_name}"))
    _register(_name, Kernel(compose=_compose, overload="int", autocast="fp32_result"))
_register(
    "_softmax _log_softmax",
    Kernel(results=activation.softmax_results, copies=dense_copies_of_first(1)),
)
_register(
    "_softmax_backward_data",
    Kernel(copies=dense_copies_of_first(2), cuda_copies=activation.softmax_backward_copies),
)
_register(
    "_log_softmax_backward_data",
    Kernel(results=activation.log_softmax_backward_results, copies=dense_copies_of_first(2)),
)
_register("_safe_softmax", Kernel(decomposes=True))
_register("log_sigmoid_forward", Kernel(results=activation.log_sigmoid_results))
_register("prelu", Kernel(autocast="lower"))
_register("dropout", Kernel(compose=activation.dropout))
_register("native_dropout_backward", Kernel(results=activation.dropout_backward_results))

# Recurrent layers
for _mode, _name in enumerate(["rnn_relu", "rnn_tanh", "lstm", "gru"]):
    _register(_name, Kernel(compose=partial(recurrent.compose, _mode), overload="input"))
_register(
    "_cudnn_rnn",
    Kernel(
        results=recurrent.results,
        cuda_copies=recurrent.copies,
        autocast="fp16",  # Even if bf16 was asked for. Every call casts the weights anew.
        note=notes.CUDNN_RNN,
    ),
)
_register(
    "_cudnn_rnn_backward",
    Kernel(
        results=recurrent.backward_results,
        cuda_copies=recurrent.backward_copies,
        workspace=recurrent.backward_workspace,
    ),
)
_register("mkldnn_rnn_layer", Kernel(note=notes.ONEDNN_RNN))
_register("lstm_cell", Kernel(compose=rnn_cells.lstm, autocast="lower"))
_register("gru_cell", Kernel(compose=rnn_cells.gru, autocast="lower"))
_register("rnn_tanh_cell rnn_relu_cell miopen_rnn", Kernel(autocast="lower"))
_register("_thnn_fused_lstm_cell", Kernel(results=rnn_cells.lstm_results, autocast="lower"))
_register("_thnn_fused_gru_cell", Kernel(results=rnn_cells.gru_results, autocast="lower"))
_register("_thnn_fused_gru_cell_backward", Kernel(results=rnn_cells.gru_backward_results))

# Losses
_register("mse_loss smooth_l1_loss", Kernel(sums_terms=True, shrinks_result=True))
_register("huber_loss", Kernel(sums_terms=True))
_register("soft_margin_loss", Kernel(shrinks_result=True))
_register("binary_cross_entropy", Kernel(shrinks_result=True, autocast="error"))
_register("binary_cross_entropy_with_logits", Kernel(decomposes=True))
_register("nll_loss_forward", Kernel(copies=dense_copies_of_first(1)))

# Reductions
_register("sum prod", Kernel(casts_input=True, reads_half=True, autocast="fp32_result"))
_register("mean nansum", Kernel(casts_input=True, reads_half=True))
_register("cumsum cumprod", Kernel(casts_input=True, autocast="fp32_result"))
_register("linalg_vector_norm linalg_matrix_norm", Kernel(autocast="fp32_result"))
_register("logsumexp", Kernel(decomposes=True))
_register("_foreach_norm", Kernel(workspace=reduction.foreach_norm_workspace))
_register(
    "embedding_dense_backward",
    Kernel(copies=dense_copies_of_first(1), workspace=reduction.embedding_backward_workspace),
)

# Elementwise and indexing
_register("add scatter index_add put", Kernel(in_place_in_backward=True))
_register("scatter_add index_put", Kernel(in_place_in_backward=True, autocast="widest"))
_register("addcdiv addcmul atan2 grid_sampler", Kernel(autocast="widest"))
