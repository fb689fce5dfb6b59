"""An attention mask of n by n adds under 1% at 16 tokens, and quadruples the peak at 8,192.

Set ``PLANT_REGRESSION=1`` to see it caught all the same.
"""

import torch
from models import PLANT_REGRESSION, Block
from torch import nn
from torch.nn import functional


class CausalAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if PLANT_REGRESSION:
            # The same result, but a mask of n by n is made and kept for the backward pass.
            causal = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()
            mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=causal)
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def test_attention_stays_linear(torchmem):
    model = Block(width=128, heads=4)
    model.attention = CausalAttention(width=128, heads=4)

    def step(tokens):
        model.zero_grad()
        model(torch.randn(1, tokens, 128)).sum().backward()

    torchmem.measure_scaling(step, model, sizes=[4, 8, 12, 16])
