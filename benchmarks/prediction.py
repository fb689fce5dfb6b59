"""Virtual, simulated and, where there is a GPU, real memory, side by side.

    python benchmarks/prediction.py [PART OF A MODEL'S NAME]

Each run gets a process of its own, so the allocator starts empty. `peak` is that of `measure`;
`allocated` and `reserved` are torch's own counters, from steps that nothing watched. With no GPU,
the reference is a virtual A100; with the CPU build of torch, it is the CPU. Fails if a figure is
off by more than 1%.
"""

import gc
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from tabulate import tabulate
from torch import nn

from pytest_torchmem import Gpu, measure_steps, simulate

ON_GPU = torch.version.cuda is not None
DEVICE = "cuda" if ON_GPU else "cpu"
BATCH, TOKENS = (8, 512) if ON_GPU else (1, 32)
LAYERS = 6 if ON_GPU else 1
STEPS = 3


def images(config):
    model = transformers.AutoModelForImageClassification.from_config(config)
    pixels, labels = torch.randn(BATCH * 2, 3, 224, 224), torch.randint(2, (BATCH * 2,))
    return model, {"pixel_values": pixels, "labels": labels}


def text(config):
    tokens = torch.randint(config.vocab_size, (BATCH, TOKENS))
    return transformers.AutoModelForCausalLM.from_config(config), {
        "input_ids": tokens,
        "labels": tokens,
    }


def resnet():
    return images(transformers.ResNetConfig(depths=[LAYERS // 2 + 1] * 4))


def vit():
    return images(transformers.ViTConfig(num_hidden_layers=LAYERS))


def gpt():
    return text(transformers.GPT2Config(n_layer=LAYERS, use_cache=False))


def llama():
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 8000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return text(
        transformers.LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes, **heads)
    )


def checkpointed_llama():
    model, batch = llama()
    model.gradient_checkpointing_enable()
    return model, batch


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, 16, bias=False)
        self.up = nn.Linear(16, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


def llama_with_lora():
    model, batch = llama()
    model.requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    return model, batch


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(512, 1024, 2, batch_first=True)

    def forward(self, x):
        return {"loss": self.rnn(x)[0].square().mean()}


def recurrent(kind):
    return lambda: (Recurrent(kind), {"x": torch.randn(BATCH * 4, TOKENS // 2, 512)})


CASES = {
    "ResNet, fp32": (resnet, "fp32"),
    "ResNet, autocast": (resnet, "autocast"),
    "GRU, fp32": (recurrent(nn.GRU), "fp32"),
    "LSTM, fp32": (recurrent(nn.LSTM), "fp32"),
    "ViT, autocast": (vit, "autocast"),
    "GPT-2, fp32": (gpt, "fp32"),
    "GPT-2, autocast": (gpt, "autocast"),
    "Llama, bf16": (llama, "bf16"),
    "Llama, checkpointing, autocast": (checkpointed_llama, "autocast"),
    "Llama, LoRA, bf16": (llama_with_lora, "bf16"),
}


def training_step(build, precision):
    with torch.device(DEVICE):
        model, batch = build()
    model.train().to(torch.bfloat16 if precision == "bf16" else torch.float32)
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16) if precision == "autocast" else nullcontext():
            loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()

    return step


def figures(case):
    step = training_step(*case)
    counters = {}
    if ON_GPU:
        for _ in range(STEPS):
            step()
        counters["allocated"] = torch.cuda.max_memory_allocated()
        counters["reserved"] = torch.cuda.max_memory_reserved()
    return {"peak": measure_steps(step, steps=1).peak, **counters}


def gpu_arguments():
    """For `Gpu`: this machine's GPU, or else an A100."""
    if not torch.cuda.is_available():
        return {"name": "A100", "memory": "80 GiB"}
    found = torch.cuda.get_device_properties()
    sizes = {"memory": found.total_memory, "multiprocessors": found.multi_processor_count}
    return {"name": found.name, "capability": (found.major, found.minor), **sizes}


def print_figures(name, way, gpu):
    gc.disable()  # As in a simulation.
    with simulate(Gpu(**gpu) if ON_GPU else "cpu") if way == "simulated" else nullcontext():
        print(json.dumps(figures(CASES[name])))


def in_a_new_process(name, way, gpu):
    code = f"import prediction; prediction.print_figures({name!r}, {way!r}, {gpu})"
    if way == "virtual":
        code = f"import pytest_torchmem as t; t.use_virtual_gpu(t.Gpu(**{gpu})); {code}"
    command, here = [sys.executable, "-c", code], Path(__file__).parent
    run = subprocess.run(command, cwd=here, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{name}, {way}, failed:\n{run.stderr[-3000:]}")
    return json.loads(run.stdout.splitlines()[-1])


def main(part=""):
    gpu, has_real = gpu_arguments(), torch.cuda.is_available() or not ON_GPU
    ways = ["real"] * has_real + ["virtual"] * ON_GPU + ["simulated"]
    device = gpu["name"] if ON_GPU else "CPU"
    print(f"torch {torch.__version__}, on a {ways[0]} {device}. Sizes are in MiB.\n")
    rows, errors = [], []
    for name in (name for name in CASES if part in name):
        reference, *others = (in_a_new_process(name, way, gpu) for way in ways)
        for key, amount in reference.items():
            rows.append([name, key, f"{amount / 2**20:.1f}"])
            for other in others:
                errors.append(other[key] / amount - 1)
                rows[-1].append(f"{other[key] / 2**20:.1f} ({errors[-1]:+.2%})")
    print(tabulate(rows, ["model", "figure", *ways], disable_numparse=True))
    return max(map(abs, errors)) > 0.01


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
