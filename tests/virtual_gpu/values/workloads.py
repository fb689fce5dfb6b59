"""Prints what the allocator saw of some steps, before and after `install`. Run as a script."""

import json

from pytest_torchmem.virtual_gpu.library import DeviceProperties, load


def workloads():
    import torch
    from torch import nn

    def train(make, shape, **options):
        def step():
            model = make().cuda()
            optimizer = torch.optim.AdamW(model.parameters(), **options)
            for _ in range(2):
                with torch.autocast("cuda"):
                    output = model(torch.randn(shape, device="cuda"))
                (output[0] if isinstance(output, tuple) else output).sum().backward()
                optimizer.step()

        return step

    def accumulate(count):
        def step():
            x = torch.ones(count, device="cuda", requires_grad=True)
            sum((x * factor).sin().sum() for factor in range(4)).backward()
            return x % 3, 2**x, x.cpu()

        return step

    return {
        "transformer": train(lambda: nn.TransformerEncoderLayer(64, 2, 128), (16, 2, 64)),
        "large": train(lambda: nn.TransformerEncoderLayer(1024, 8), (512, 4, 1024), fused=True),
        "convolution": train(
            lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), (2, 3, 9, 9)
        ),
        "lstm": train(lambda: nn.LSTM(8, 8), (4, 2, 8)),
        "accumulation in place": accumulate(2**10),
        "large accumulation in place": accumulate(2**22),
    }


def allocator_figures():
    import gc

    import torch

    figures = {}
    for name, step in workloads().items():
        step()  # cuBLAS keeps its workspace.
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        gc.disable()  # So that a reference cycle of ours would show.
        step()
        stats = torch.cuda.memory_stats()
        gc.enable()
        keys = (
            "allocated_bytes.all.peak",
            "allocated_bytes.all.current",
            "allocation.all.allocated",
        )
        figures[name] = [stats[key] for key in keys]
    return figures


def recorded_figures():
    import torch

    from pytest_torchmem import measure

    model, data = torch.nn.Linear(64, 32).cuda(), torch.ones(8, 64, device="cuda")
    with measure(model) as step:
        (model(data) % 3).sum().backward()
    model.zero_grad()
    return {name: [one.peak, one.workspace, one.flops] for name, one in step.devices.items()}


if __name__ == "__main__":
    load(DeviceProperties("GPU", 2**34, 0, (8, 0), 108))
    from pytest_torchmem.virtual_gpu.values import DEFAULT_LIMIT
    from pytest_torchmem.virtual_gpu.values.install import install

    without = allocator_figures() | {"recorded": recorded_figures()}
    install(DEFAULT_LIMIT, lambda line: None)
    print(json.dumps([without, allocator_figures() | {"recorded": recorded_figures()}]))
