"""Loads, builds, moves and saves large models, and prints what each way cost the host."""

import copy
import gc
import io
import json
import os
import re
from pathlib import Path

import peft
import safetensors.torch
import torch
from torch import nn
from transformers import LlamaForCausalLM

CHECKPOINT = "llama-7b"


def figure(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def converted_on_the_host():
    return LlamaForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).cuda()


def straight_to_the_gpu():
    return LlamaForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.half, device_map="cuda")


def resized_with_lora():
    model = LlamaForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16)
    model.resize_token_embeddings(32008)
    return peft.get_peft_model(model, peft.LoraConfig(r=8)).cuda()


def by_safetensors():
    weights = safetensors.torch.load_file(f"{CHECKPOINT}/model.safetensors", device="cuda")
    return nn.ParameterList(weights.values())


def there_and_back():
    model = LlamaForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16).cuda()
    torch.save(model.state_dict(), "saved.pt")
    model.cpu().float().load_state_dict(torch.load("saved.pt"))
    os.remove("saved.pt")
    in_memory = io.BytesIO()  # As Lightning saves.
    torch.save(model.state_dict(), in_memory)
    model.load_state_dict(torch.load(io.BytesIO(in_memory.getbuffer())))
    for parameter in model.bfloat16().parameters():
        parameter.data = parameter.data.pin_memory()
    return model.cuda()


def built_and_sharded():
    """70B in 280 GB of address space, of which a 64th goes to the GPU, as under FSDP1."""
    model = nn.Sequential(*(nn.Linear(8192, 32768, bias=False) for _ in range(256)))
    model.extra = nn.ParameterList(nn.Parameter(torch.Tensor(8192, 8192)) for _ in range(16))
    for place, weight in enumerate(model.parameters()):
        (nn.init.trunc_normal_, nn.init.orthogonal_)[place % 2](weight)
        weight.data[0].zero_()
    average = copy.deepcopy(model).bfloat16()
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    flat = torch.cat([weight.detach().flatten() for weight in average.parameters()])
    return nn.ParameterList([flat.chunk(64)[0].clone().cuda()])


def many_small_layers():
    return nn.Sequential(*(nn.Linear(720, 720, bias=False) for _ in range(1000))).cuda()


costs = {}
for way in (
    converted_on_the_host,
    straight_to_the_gpu,
    resized_with_lora,
    by_safetensors,
    there_and_back,
    built_and_sharded,
    many_small_layers,
):
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, read = figure("status", "VmRSS"), figure("io", "rchar")
    on_gpu = sum(weight.nbytes for weight in way().parameters() if weight.is_cuda)
    grown = (figure("status", "VmHWM") - resident) * 1024
    costs[way.__name__] = {"on_gpu": on_gpu, "grown": grown, "read": figure("io", "rchar") - read}
    gc.collect()
print(json.dumps(costs))
