"""Calls as models make them. The samples of OpInfo lack these operators, sizes or options."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.simulation.fidelity.calls import Blank, call

bf16, long = torch.bfloat16, torch.int64
trained = partial(Blank, requires_grad=True)
attention = functional.scaled_dot_product_attention
MATRIX, ROWS, IMAGES = (4096, 4096), (256, 65536), (32, 64, 64, 64)


def in_evaluation(build, *inputs, **options):
    with torch.no_grad():
        return build().cuda().eval()(*inputs, **options)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda", **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def self_attention(data):
    return in_evaluation(partial(nn.MultiheadAttention, 512, 8, batch_first=True), data, data, data)


def optimizer_step(kind, *weights, **options):
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    nn.utils.clip_grad_value_(weights, 1.0)
    nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer, scaler = kind(weights, **options), torch.amp.GradScaler()
    scaler.scale(torch.ones((), device="cuda"))
    for _ in range(2):
        scaler.step(optimizer)
        scaler.update()


def factories(*shape):
    made = [
        make(shape, device="cuda") for make in (torch.zeros, torch.ones, torch.rand, torch.randn)
    ]
    made += [torch.empty(shape, device="cuda"), torch.full(shape, 2, device="cuda")]
    made += [torch.randint(8, shape, device="cuda"), torch.eye(*shape, device="cuda")]
    count = made[0].numel()
    return *made, torch.arange(count, device="cuda"), torch.linspace(0, 1, count, device="cuda")


def experts(tokens, weights):
    offsets = torch.arange(1, 5, dtype=torch.int32, device="cuda") * (len(tokens) // 4)
    return torch._grouped_mm(tokens, weights, offsets)


def heads(count, length, width, dtype=bf16):
    return trained(8, count, length, width, dtype=dtype)


def packed_attention(packed, backend):
    """As models do it: views of one projection, with the heads after the positions."""
    with sdpa_kernel(backend):
        return attention(*packed.transpose(1, 3).unbind(2), is_causal=True).transpose(1, 2)


OPTIMIZERS = [
    *((getattr(torch.optim, name), {}) for name in ("Adagrad", "Adamax", "NAdam", "RMSprop")),
    (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    (torch.optim.Adam, {"fused": True}),
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.AdamW, {"amsgrad": True}),
    (torch.optim.AdamW, {"capturable": True}),
    (torch.optim.AdamW, {"foreach": False}),
]

# None of these may need a note.
COMMON_CALLS = [
    call(torch.sort, Blank(*ROWS)),
    call(torch.sort, Blank(*MATRIX)),
    call(torch.sort, Blank(64, 2**18, dtype=bf16), descending=True),
    call(torch.sort, Blank(16, 2**20)),
    call(torch.sort, Blank(2**24, dtype=long)),
    call(torch.sort, Blank(65536, 256), dim=0, stable=True),
    call(torch.topk, trained(*ROWS), 50),
    call(torch.topk, Blank(*ROWS), 8192),
    call(torch.multinomial, Blank(*ROWS), 2, True),
    call(torch.multinomial, Blank(*ROWS), 1),
    call(torch.roll, trained(*IMAGES), (3, 3), (1, 2)),
    call(torch.roll, trained(*MATRIX, layout="transposed"), 3, 0),
    call(torch.isin, Blank(*MATRIX, dtype=long), Blank(8, dtype=long)),
    call(torch.cumprod, trained(*MATRIX), 1),
    call(torch.cdist, trained(1024, 256), trained(512, 256), 1),
    call(torch.cdist, trained(4096, 1024), trained(2048, 1024)),
    call(torch.Tensor.__getitem__, trained(2**24), Blank(2**22, dtype=long)),
    call(torch.Tensor.__getitem__, trained(*MATRIX), Blank(8192, dtype=long, layout="sliced")),
    call(
        torch.Tensor.__getitem__,
        trained(*MATRIX),
        (Blank(2048, 1, dtype=long), Blank(2048, dtype=long)),
    ),
    call(torch.masked_scatter, Blank(*MATRIX), Blank(4096, 1, dtype=torch.bool), Blank(*MATRIX)),
    call(lambda data: functional.hardswish(data * 2, inplace=True), trained(*IMAGES)),
    call(functional.one_hot, Blank(2**20, dtype=long), 16),
    *(
        call(functional.interpolate, trained(*shape, layout=layout), scale_factor=2, mode=mode)
        for mode in ("nearest", "bilinear", "bicubic")
        for shape in (IMAGES, (64, 3, 256, 256))
        for layout in ("dense", "channels last")
    ),
    call(functional.interpolate, trained(*IMAGES), (32, 32), mode="bilinear", antialias=True),
    call(functional.linear, trained(8, 512, 1024), trained(4096, 1024), trained(4096)),
    *(call(reduce, Blank(*MATRIX), 0) for reduce in (torch.argmax, torch.var, torch.amax)),
    call(torch.sum, Blank(2**18, 4096), 0),
    call(functional.embedding, Blank(2**16, dtype=long), trained(2, 1024, dtype=bf16)),
    call(functional.embedding, Blank(2**16, dtype=long), trained(8192, 1024)),
    call(functional.cross_entropy, trained(*ROWS), Blank(256, dtype=long)),
    call(functional.cross_entropy, trained(*IMAGES), Blank(32, 64, 64, dtype=long)),
    call(functional.layer_norm, trained(2**17, 128), [128], trained(128), trained(128)),
    call(functional.rms_norm, trained(2**17, 128), [128], trained(128)),
    *(
        call(function, trained(*IMAGES, layout=layout), *rest)
        for layout in ("dense", "channels last")
        for function, *rest in [
            (functional.conv2d, trained(64, 64, 3, 3, layout=layout), trained(64)),
            (functional.conv2d, trained(64, 1, 3, 3, layout=layout), None, 1, 1, 1, 64),
            (functional.conv_transpose2d, trained(64, 64, 2, 2), trained(64), 2),
            (functional.batch_norm, None, None, trained(64), trained(64), True),
            (functional.group_norm, 32, trained(64), trained(64)),
            (functional.max_pool2d, 2),
            (functional.avg_pool2d, 2),
            (functional.adaptive_avg_pool2d, 7),
        ]
    ),
    call(attention, *[heads(16, 1024, 64)] * 3, is_causal=True),
    *(
        call(packed_attention, trained(8, 1024, 3, 16, 64, dtype=bf16), getattr(SDPBackend, name))
        for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
    ),
    # The virtual GPU does not know the workspace of its backward pass.
    call(packed_attention, Blank(8, 1024, 3, 16, 64, dtype=bf16), SDPBackend.CUDNN_ATTENTION),
    call(attention, *[heads(16, 1000, 88, torch.float32)] * 3),
    call(attention, *[heads(128, 130, 64)] * 3, Blank(130, 130, dtype=torch.bool)),
    call(attention, heads(32, 1024, 128), *[heads(4, 1024, 128)] * 2, enable_gqa=True),
    call(attention, heads(32, 512, 128), *[heads(1, 512, 128)] * 2),
    call(attention, *[trained(64, 512, 128, dtype=bf16)] * 3),
    call(partial(in_evaluation, encoder), Blank(32, 1024, 512)),
    call(
        partial(in_evaluation, partial(encoder, norm_first=True)),
        Blank(32, 1024, 512),
        mask=Blank(1024, 1024, dtype=torch.bool),
        is_causal=False,
    ),
    call(
        partial(in_evaluation, encoder),
        Blank(8, 2048, 512),
        src_key_padding_mask=Blank(8, 2048, dtype=torch.bool),
    ),
    call(self_attention, Blank(32, 1024, 512)),
    *(
        call(experts, trained(16384, 1024, dtype=dtype), trained(4, 1024, 2048, dtype=dtype))
        for dtype in (bf16, torch.float32)
    ),
    *(
        call(partial(optimizer_step, kind), *[trained(*MATRIX)] * 2, **options)
        for kind, options in OPTIMIZERS
    ),
    call(factories, *MATRIX),
]
