"""An ordinary training script, which knows nothing of torchmem. It needs a GPU, real or virtual."""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
batch_size = parser.parse_args().batch_size

layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 8).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100_000):
    loss = model(torch.randn(batch_size, 1024, 2048, device="cuda")).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
