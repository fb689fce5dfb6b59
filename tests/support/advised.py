"""Models on which advice can be followed, and a training step with each fault as a switch."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import pytest_torchmem

WORDS, WIDTH, HEADS = 512, 64, 4


class Attention(nn.Module):
    def __init__(self, fused, dropout):
        super().__init__()
        self.fused, self.dropout = fused, dropout
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, None, self.dropout, True)
        else:
            future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
            scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
            scores = scores.masked_fill(future, -torch.inf).softmax(-1)
            mixed = functional.dropout(scores, self.dropout) @ v
        return self.out(mixed.transpose(1, 2).reshape(batch, length, WIDTH))


class Block(nn.Module):
    def __init__(self, fused, dropout):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention(fused, dropout)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in "12")
        self.norm1, self.norm2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)

    def forward(self, x):
        out = self.norm1(self.conv1(x)).relu_()
        out = self.norm2(self.conv2(out))
        out += x
        return out.relu_()


class Net(nn.Module):
    """Gives logits for each token or pixel. ``blocks`` is the name of what repeats."""

    def __init__(self, stem, blocks, head):
        super().__init__()
        self.stem, self.blocks, self.head = stem, blocks, head

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def gpt(fused=True, dropout=0.0, depth=3):
    blocks = nn.Sequential(*(Block(fused, dropout) for _ in range(depth)))
    return Net(nn.Embedding(WORDS, WIDTH), blocks, nn.Linear(WIDTH, WORDS))


def encoder(dropout=0.0, depth=3):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout, batch_first=True)
    blocks = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    return Net(nn.Embedding(WORDS, WIDTH), blocks, nn.Linear(WIDTH, WORDS))


def cnn(depth=4):
    blocks = nn.Sequential(*(Residual(24) for _ in range(depth)))
    return Net(nn.Conv2d(3, 24, 3, padding=1), blocks, nn.Conv2d(24, 32, 1))


def llama(fused=True, depth=3, **more):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=depth,
        num_attention_heads=HEADS,
        attn_implementation="sdpa" if fused else "eager",
        **{"num_key_value_heads": HEADS // 2, **more},
    )
    return LlamaForCausalLM(config)


def lora(fused=True):
    import peft

    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    return peft.get_peft_model(llama(fused), adapters)


def gpt2(fused=True, dropout=0.0, depth=3):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": WORDS, "n_embd": WIDTH, "n_layer": depth, "n_head": HEADS}
    kernel = "sdpa" if fused else "eager"
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(
        GPT2Config(**sizes, **tokens, attn_pdrop=dropout, attn_implementation=kernel)
    )


def checkpointed(model):
    if not isinstance(model, Net):
        model.gradient_checkpointing_enable()
        return model
    for block in getattr(model.blocks, "layers", model.blocks):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def batch_for(model, device, batch, length):
    if isinstance(getattr(model, "stem", None), nn.Conv2d):
        return torch.ones(batch, 3, length // 8, 16, device=device)
    return torch.ones(batch, length, dtype=torch.long, device=device)


def outputs_of(model, data):
    return model(data) if isinstance(model, Net) else model(data, labels=data)


def loss_of(outputs):
    if not isinstance(outputs, torch.Tensor):
        return outputs.loss
    return outputs.flatten(0, 1).log_softmax(-1).mean()


def train(
    model,
    device="cpu",
    *,
    batch=2,
    length=128,
    optimizer=torch.optim.SGD,
    zero="before",
    holds_outputs=False,
    autocast=False,
    passes=1,
    flops=True,
):
    """``zero`` says when the gradients are cleared: before, between, after, or ``in place``."""
    model.to(device)
    data = batch_for(model, device, batch, length)
    optimizer = optimizer([one for one in model.parameters() if one.requires_grad])
    precision = partial(torch.autocast, device, torch.bfloat16) if autocast else nullcontext

    def step():
        if zero in ("before", "in place"):
            optimizer.zero_grad(set_to_none=zero == "before")
        for _ in range(passes):
            with precision():
                outputs = outputs_of(model, data)
                loss = loss_of(outputs)
            if not holds_outputs:
                del outputs
            if zero == "between":
                optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        if zero == "after, in place":
            optimizer.zero_grad(set_to_none=False)

    return pytest_torchmem.measure_steps(step, model, optimizer, steps=1, flops=flops)


def infer(model, device="cpu", *, gradients=True, batch=2, length=128, autocast=False):
    data = batch_for(model.to(device), device, batch, length)
    precision = torch.autocast(device, torch.bfloat16) if autocast else nullcontext()
    with pytest_torchmem.measure(model) as step, torch.set_grad_enabled(gradients), precision:
        outputs = outputs_of(model, data)
    del outputs
    return step


def advice_of(measurement, code):
    """The largest of this kind, or None."""
    assert [one.text for one in measurement.advice if one.code == "unavailable"] == []
    return next((one for one in measurement.advice if one.code == code), None)


def assert_saves(code, before, after):
    advice = advice_of(before, code)
    real = before.peak - after.peak
    assert advice is not None, f"following it saves {real:,} of {before.peak:,}"
    assert abs(advice.saves - real) <= real / 10, f"{advice.saves:,} for {real:,}"
    return advice.text
