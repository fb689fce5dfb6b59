"""Steps to compare between machines: torch's own samples, and layers at real sizes."""

import itertools
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = (torch.float32, torch.bfloat16)
SAMPLES = 3
# torch's samples are too small to be shared between threads, so they are also tried enlarged.
_ENLARGED_SIZES, _ELEMENTS, _MOST_ELEMENTS = (5, 10, 20), 2**16, 2**19
# Enlarging makes a matrix singular and its pivots invalid, on which LAPACK can hang.
_SOLVERS = ("linalg.", "lu", "cholesky", "svd", "pca_", "pinverse", "geqrf", "ormqr", "logdet")


def forward_and_backward(function, *args, **kwargs):
    result = function(*args, **kwargs)
    outputs = [one for one in tree_leaves(result) if getattr(one, "requires_grad", False)]
    if outputs := [one for one in outputs if one.layout is torch.strided]:
        torch.autograd.backward(outputs, [torch.ones_like(one) for one in outputs])


def _enlarged(values):
    tensors = [one for one in tree_leaves(values) if isinstance(one, torch.Tensor)]
    axes = max((sum(n in _ENLARGED_SIZES for n in one.shape) for one in tensors), default=0)
    if not axes or any(one.layout is not torch.strided for one in tensors):
        return None
    largest = max(one.numel() for one in tensors)
    times = min(64, int((_ELEMENTS / max(largest, 1)) ** (1 / axes)) + 1)
    if largest * times**axes > _MOST_ELEMENTS:
        return None

    def repeat(tensor):
        larger = tensor.detach().repeat(
            [times if n in _ENLARGED_SIZES else 1 for n in tensor.shape]
        )
        return larger.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, repeat, values)


def _spread(samples):
    """A few from all over the list, whose first ones are often empty or scalar."""
    samples = list(itertools.islice(samples, 60))
    return samples[:: -max(1, len(samples) // SAMPLES)][:SAMPLES]


def _operator_steps(operator, dtype):
    grad = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu")
    # OpInfo.sample_inputs would seed every generator for each sample, which takes longer.
    for sample in _spread(operator.sample_inputs_func(operator, "cpu", dtype, grad)):
        values = (sample.input, *sample.args), sample.kwargs
        larger = None if operator.name.startswith(_SOLVERS) else _enlarged(values)
        for args, kwargs in filter(None, [values, larger]):
            yield partial(forward_and_backward, operator.op, *args, **kwargs)


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    for operator, dtype in itertools.product(op_db, DTYPES):
        if dtype in operator.supported_dtypes("cpu"):
            yield f"{operator.full_name} {dtype}", partial(_operator_steps, operator, dtype)


def _module_steps(info, dtype, training):
    options = {"device": "cpu", "dtype": dtype, "requires_grad": training, "training": training}
    for sample in _spread(info.module_inputs_func(info, **options)):
        if (given := sample.forward_input) is not None:
            built = sample.constructor_input
            module = info.module_cls(*built.args, **built.kwargs).to(dtype).train(training)
            run = forward_and_backward if training else torch.no_grad()(forward_and_backward)
            yield partial(run, module, *given.args, **given.kwargs)


def modules():
    from torch.testing._internal.common_modules import module_db

    for info, dtype, training in itertools.product(module_db, DTYPES, (True, False)):
        name = f"{info.name} {dtype} {'train' if training else 'eval'}"
        yield name, partial(_module_steps, info, dtype, training)


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


class WrittenOutAttention(nn.Module):
    def forward(self, x):
        heads = x.transpose(0, 1)
        return (heads @ heads.mT).softmax(-1) @ heads


IMAGES, TOKENS = (4, 32, 28, 28), (4, 48, 128)
LAYERS = {
    "Conv1d": (lambda: nn.Conv1d(48, 64, 3), TOKENS),
    "Conv1d depthwise": (lambda: nn.Conv1d(48, 48, 4, groups=48), TOKENS),
    "Conv2d": (lambda: nn.Conv2d(32, 32, 3, padding=1), IMAGES),
    "Conv2d 1x1": (lambda: nn.Conv2d(32, 64, 1), IMAGES),
    "Conv2d grouped": (lambda: nn.Conv2d(32, 128, 1, groups=4), IMAGES),
    "Conv2d depthwise": (lambda: nn.Conv2d(32, 32, 3, groups=32), IMAGES),
    "Conv2d dilated": (lambda: nn.Conv2d(32, 16, 3, dilation=2), IMAGES),
    "Conv2d unbatched": (lambda: nn.Conv2d(32, 16, 1), IMAGES[1:]),
    "Conv3d": (lambda: nn.Conv3d(4, 8, 3, groups=2), (2, 4, 8, 16, 16)),
    "Conv3d 1x1": (lambda: nn.Conv3d(16, 8, 1), (2, 16, 8, 16, 16)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(32, 16, 2, stride=2, groups=2), IMAGES),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(32), IMAGES),
    "GroupNorm": (lambda: nn.GroupNorm(4, 32), IMAGES),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(32, affine=True), IMAGES),
    "MaxPool2d": (lambda: nn.MaxPool2d(3, 2), IMAGES),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d(1), IMAGES),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGES),
    "PReLU": (lambda: nn.PReLU(32), IMAGES),
    "Linear": (lambda: nn.Linear(128, 256), TOKENS),
    "LayerNorm": (lambda: nn.LayerNorm(128), TOKENS),
    "RMSNorm": (lambda: nn.RMSNorm(128), TOKENS),
    "GELU": (nn.GELU, IMAGES),
    "Dropout": (nn.Dropout, IMAGES),
    "LogSoftmax": (lambda: nn.LogSoftmax(1), IMAGES),
    "attention": (Attention, (2, 4, 128, 32)),
    "attention of one sample": (WrittenOutAttention, (128, 4, 32)),
    "TransformerEncoderLayer": (
        lambda: nn.TransformerEncoderLayer(128, 4, 256, batch_first=True),
        TOKENS,
    ),
    "RNN": (lambda: nn.RNN(128, 64), TOKENS),
    "GRU": (lambda: nn.GRU(128, 64), TOKENS),
    "LSTM": (lambda: nn.LSTM(128, 64, 2), TOKENS),
}


def _layer_steps(build, shape, dtype):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for layout in {torch.contiguous_format: 0, formats.get(len(shape), torch.contiguous_format): 0}:
        x = torch.randn(shape, dtype=dtype).contiguous(memory_format=layout)
        yield partial(forward_and_backward, build().to(dtype), x.clone().requires_grad_())
        # What follows a layer may have to copy its result, if that has another layout.
        yield partial(torch.no_grad()(_then_flatten), build().to(dtype).eval(), x)
    if dtype is torch.bfloat16:
        forward = torch.autocast("cpu")(build())
        yield partial(forward_and_backward, forward, torch.randn(shape, requires_grad=True))


def _then_flatten(module, x):
    return tree_leaves(module(x))[0].flatten()


def layers():
    for (name, (build, shape)), dtype in itertools.product(LAYERS.items(), DTYPES):
        yield f"{name} {dtype}", partial(_layer_steps, build, shape, dtype)
