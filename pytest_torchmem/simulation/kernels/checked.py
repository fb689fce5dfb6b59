"""The calls of operators for which a simulation has been seen to agree with the virtual GPU.

tests/simulation/fidelity/test_operators.py compares the two. List an operator only if it is called
there, on large tensors, in the layouts that its list stands for.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.simulation.kernels.layouts import layout_of
from pytest_torchmem.simulation.kernels.sorting import compares_all_pairs
from pytest_torchmem.torch_compat.dispatcher import OpOverload, all_arguments, name_of


def _names(text: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in text.split())


# Beside these lists, all elementwise and foreach operators are checked, in any layout.
IN_ANY_LAYOUT = _names("""
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _batch_norm_with_update _cdist_backward
    _cdist_forward _grouped_mm _log_softmax _log_softmax_backward_data _prelu_kernel
    _prelu_kernel_backward _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward _softmax
    _softmax_backward_data _to_copy _transformer_encoder_layer_fwd _upsample_nearest_exact2d
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d addmm addmv all amax amin any
    argmax argmin as_strided_copy avg_pool2d_backward baddbmm batch_norm_backward bernoulli_
    block_diag bmm cat cauchy_ channel_shuffle complex constant_pad_nd convolution
    convolution_backward copy_ cumprod cumsum diag_embed diagonal_backward diagonal_copy
    diagonal_scatter embedding embedding_dense_backward empty_like expand_copy exponential_ fill_
    flip floor_divide fractional_max_pool2d fractional_max_pool3d fractional_max_pool3d_backward
    gather geometric_ glu_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d
    grid_sampler_3d_backward hardshrink_backward hardswish hardswish_backward hardtanh_backward
    histc huber_loss index index_add index_add_ index_copy index_fill index_put index_select
    leaky_relu_backward linalg_cross linalg_vector_norm log_normal_ log_sigmoid_backward
    log_sigmoid_forward masked_fill_ max max_pool2d_with_indices max_pool2d_with_indices_backward
    mean min mm mse_loss_backward multinomial nansum narrow_copy native_dropout native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward new_empty
    new_empty_strided new_zeros nll_loss2d_backward nll_loss_backward nll_loss_forward normal_
    ones_like permute_copy pixel_unshuffle polar put reflection_pad1d repeat replication_pad1d
    replication_pad1d_backward replication_pad2d replication_pad2d_backward replication_pad3d
    replication_pad3d_backward roll rot90 scatter scatter_add select_backward select_scatter
    slice_backward slice_scatter smooth_l1_loss softshrink_backward sort split_with_sizes_copy
    squeeze_copy stack std sum t_copy take topk trace transpose_copy tril triu unfold_backward
    unfold_copy uniform_ unsafe_split unsqueeze_copy upsample_bicubic2d upsample_bicubic2d_backward
    upsample_bilinear2d upsample_bilinear2d_backward upsample_linear1d upsample_linear1d_backward
    upsample_nearest1d upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward
    upsample_nearest3d upsample_trilinear3d upsample_trilinear3d_backward var view_copy where zero_
    zeros_like
""")
IF_DENSE = _names("""
    _adaptive_avg_pool2d _native_batch_norm_legit avg_pool2d fractional_max_pool2d_backward
    max_pool3d_with_indices max_pool3d_with_indices_backward native_batch_norm
    native_batch_norm_backward
""")
"""With the channels first or last."""
IF_CONTIGUOUS = _names("""
    _adaptive_avg_pool3d_backward _amp_foreach_non_finite_check_and_unscale_ _chunk_cat
    _embedding_bag_backward _embedding_bag_forward_only _fused_adam_ _fused_adamw_ _fused_sgd_
    _native_multi_head_attention _segment_reduce_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward _upsample_nearest_exact3d_backward abs_ adaptive_max_pool2d
    adaptive_max_pool2d_backward adaptive_max_pool3d adaptive_max_pool3d_backward addbmm addr
    alias_copy aminmax arange as_strided_scatter avg_pool3d avg_pool3d_backward baddbmm_ bucketize
    copysign_ cummax cummin cumprod_ cumsum_ dot elu_backward embedding_renorm_ empty
    empty_permuted eq_ eye fill full full_like glu hardsigmoid_backward hardswish_
    huber_loss_backward im2col index_copy_ index_fill_ index_put_ isin kthvalue linspace
    logcumsumexp masked_scatter max_unpool2d max_unpool3d median mish_ mish_backward mse_loss
    multi_margin_loss mv nanmedian new_full new_ones nll_loss2d_forward nonzero_static norm ones
    pixel_shuffle prod put_ rand randint randint_like randn randn_like reflection_pad1d_backward
    reflection_pad2d reflection_pad2d_backward reflection_pad3d reflection_pad3d_backward
    rrelu_with_noise rrelu_with_noise_ rrelu_with_noise_backward scatter_ scatter_add_ searchsorted
    smooth_l1_loss_backward softplus_backward threshold_ tril_ triu_ upsample_nearest3d_backward
    vdot zeros
""")
_NOT_ONE_KERNEL = _names("mvlgamma mvlgamma_")
"""Elementwise, but with temporaries."""

UNCHECKED_GRADIENTS = frozenset(
    [
        "BinaryCrossEntropyWithLogitsBackward0",
        "MaxBackward1",
        "MinBackward1",
        "MedianBackward0",
        "NanmedianBackward0",
        "ProdBackward0",
        "ProdBackward1",
        "RenormBackward0",
        "SpecialXlog1PyBackward0",
        "StdMeanBackward0",
        "TraceBackward0",
        "VarMeanBackward0",
        "XlogyBackward0",
    ]
)
"""Nodes that call checked operators, but others on fake tensors than on real ones."""


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=layout_of(tensor))


def _takes_cudnn(call: SimpleNamespace) -> bool:
    """Or torch's own depthwise kernel. Its other kernels unfold the input into a large matrix."""
    is_padded_far = max(call.output_padding, default=0) >= min(call.stride)
    return torch.backends.cudnn.enabled and not is_padded_far


_CONDITIONS: dict[str, Callable[[SimpleNamespace], bool]] = {
    "aten::convolution": _takes_cudnn,
    "aten::convolution_backward": lambda call: call.groups == 1 or _is_dense(call.input),
    "aten::native_group_norm": lambda call: call.HxW > 1,
    "aten::_scaled_dot_product_efficient_attention_backward": lambda call: (
        call.query.shape[2] >= 32
    ),
    "aten::_softmax_backward_data": lambda call: call.output.is_contiguous(),
    "aten::_cdist_forward": lambda call: call.x1.shape[:-2] == call.x2.shape[:-2],
    "aten::multinomial": lambda call: call.replacement or call.num_samples == 1,
    "aten::isin": lambda call: compares_all_pairs(*list(vars(call).values())[:2]),
}


def is_checked(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], large: Sequence[Tensor]
) -> bool:
    """``large`` has those of the arguments whose layout matters."""
    name = name_of(operator)
    if name in _CONDITIONS and not _CONDITIONS[name](all_arguments(operator, args, kwargs)):
        return False
    if name in IF_DENSE:
        return all(map(_is_dense, large))
    if name in IF_CONTIGUOUS:
        return all(tensor.is_contiguous() for tensor in large)
    is_elementwise = torch.Tag.pointwise in getattr(operator, "tags", ())
    if is_elementwise or name.startswith("aten::_foreach_"):
        return name not in _NOT_ONE_KERNEL
    return name in IN_ANY_LAYOUT
