"""Moves between the host and the GPU, each before `install` and after. Run as a script."""

import copy
import itertools
import json
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from pytest_torchmem.programs import host_weights
from pytest_torchmem.programs.host_weights import factories, loading
from pytest_torchmem.virtual_gpu.values import DEFAULT_LIMIT

SIDE = 1040  # Over the limit in half precision too.
LAYOUTS = (lambda x: x, lambda x: x.T, lambda x: x.repeat(1, 2)[:, ::2])


def copies():
    choices = (LAYOUTS, LAYOUTS, (torch.float32, torch.half), (False, True))
    for host_layout, gpu_layout, dtype, non_blocking in itertools.product(*choices):
        host = host_layout(torch.ones(SIDE, SIDE))
        gpu = gpu_layout(torch.empty(SIDE, SIDE, dtype=dtype, device="cuda"))
        gpu.copy_(host, non_blocking)
        host.copy_(gpu, non_blocking)
        host.to("cuda", dtype, non_blocking)
        gpu.to("cpu", torch.float32, non_blocking)
        gpu.copy_(torch.ones(SIDE, 1).expand(-1, SIDE), non_blocking)


def training():
    model = nn.Sequential(nn.Embedding(SIDE, SIDE), nn.Linear(SIDE, SIDE)).bfloat16()
    average = copy.deepcopy(model).cuda()
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    model(torch.arange(8).cuda()).sum().backward()
    optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], "new.pt")
    weights, state = torch.load("new.pt", map_location="cpu")
    average.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert next(model.cpu().parameters()).data.pin_memory().is_pinned()


def files():
    return [
        torch.load("old.pt", map_location="cuda"),
        torch.load("old.pt", map_location="cuda", mmap=True),
        safetensors.torch.load_file("old.safetensors", device="cuda"),
    ]


def allocator_calls(run):
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(context=None)
    run()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    return [[entry["action"], entry["size"]] for entry in trace if entry["action"] != "snapshot"]


def small_values():
    """Of large tensors of the host, what is small enough for the GPU is true there."""
    ids = torch.load("old.pt")["ids"].cuda()
    rows = (torch.ones(SIDE, SIDE) * 3)[:2].cuda()
    expanded = torch.full((SIDE,), 2.0, device="cuda").expand(SIDE, -1).cpu()
    return [int(ids.sum()), float(rows.sum()), float(expanded.sum())]


def main():
    content = {"weight": torch.ones(SIDE, SIDE), "ids": torch.arange(2**19)}
    torch.save(content, "old.pt")
    safetensors.torch.save_file(content, "old.safetensors")
    cases = (copies, training, files)
    results = {"plain": {run.__name__: allocator_calls(run) for run in cases}}
    factories.EMPTY_ALLOWANCE = factories.FILLED_ALLOWANCE = loading.SMALL_FILE = 0
    reads = []
    host_weights.install(DEFAULT_LIMIT, reads.append)
    results |= {"small_values": small_values(), "reads": len(reads)}
    results["deferred"] = {run.__name__: allocator_calls(run) for run in cases}
    Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
