"""Predicted beside measured memory, on whatever GPU this machine has.

    python benchmarks/prediction.py

Each model gets a process of its own, so the allocator starts empty. `peak` is that of `measure`;
`allocated` and `reserved` are torch's own counters, from steps that nothing watched. With no GPU,
it checks the simulation of the CPU instead. Fails if a figure is off by more than 1%.
"""

import gc
import json
import subprocess
import sys
from contextlib import nullcontext

import torch
import transformers
from tabulate import tabulate
from torch import nn

from pytest_torchmem import Gpu, measure_steps, simulate

ON_GPU = torch.cuda.is_available()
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


def compare(name):
    gc.disable()  # As in a simulation.
    real = figures(CASES[name])
    gpu = Gpu("this", None, torch.cuda.get_device_capability()) if ON_GPU else "cpu"
    with simulate(gpu):
        print(json.dumps([figures(CASES[name]), real]))


def main():
    print(
        torch.cuda.get_device_name() if ON_GPU else "No GPU was found: these are the CPU's figures."
    )
    print(f"torch {torch.__version__}\n")
    rows = []
    for name in CASES:
        run = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{name} failed:\n{run.stderr[-3000:]}")
        predicted, real = json.loads(run.stdout.splitlines()[-1])
        rows += [
            [name, key, predicted[key] / 2**20, real[key] / 2**20, predicted[key] / real[key] - 1]
            for key in real
        ]
    headers = ["model", "figure", "predicted, MiB", "measured, MiB", "off by"]
    print(tabulate(rows, headers, floatfmt=("", "", ".1f", ".1f", "+.2%")))
    return any(abs(row[-1]) > 0.01 for row in rows)


if __name__ == "__main__":
    compare(sys.argv[1]) if sys.argv[1:] else sys.exit(main())
