"""What `torchmem run` costs, for a 7B and a 70B Llama.

    python benchmarks/programs.py

Each row is a command of its own, from its start to its end. Fails if the verdict on three Trainer
steps with LoRA takes over three times as long as importing the libraries and running the steps
bare, or if three steps of the 70B model on 64 ranks take longer than simulate does for one.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

HERE = Path(__file__).resolve()


def fine_tune(checkpoint=None):
    """Without a checkpoint, it is bare: the model is made on the GPU, and nothing is recorded."""
    if checkpoint is None:
        from pytest_torchmem import use_virtual_gpu

        use_virtual_gpu("rtx-4090")
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

    if checkpoint is None:
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    data = [{"input_ids": [1, 2] * 256, "labels": [1, 2] * 256}] * 8
    options = {"per_device_train_batch_size": 1, "max_steps": 3, "save_strategy": "no"}
    Trainer(model, TrainingArguments("out", bf16=True, **options), train_dataset=data).train()


def shard():
    """The model is built on the host, as simulate_llama.py's is."""
    import torch
    from simulate_llama import SEVENTY
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.distributed.init_process_group("nccl")
    model = AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False, **SEVENTY))
    model.gradient_checkpointing_enable()
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        tokens = torch.randint(32000, (1, 2048), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def write_checkpoint(folder):
    sys.path.insert(0, str(HERE.parent.parent))
    from transformers import LlamaConfig

    from tests.support.checkpoints import write_sparse_llama

    write_sparse_llama(Path(folder), LlamaConfig())


def timed(folder, *arguments):
    """Seconds on the clock and on the CPU, and the GiB of the largest process."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | {"USE_HUB_KERNELS": "NO"}
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, used = os.wait4(child.pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read().decode())
    return time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 2**20


def main():
    run, seventy = ("-m", "pytest_torchmem", "run", "--gpu"), ("h100-80gb", "--world-size", 64)
    commands = {
        "7B with LoRA, bare": (HERE, "fine_tune"),
        "7B with LoRA, torchmem run": (*run, "rtx-4090", HERE, "fine_tune", "llama"),
        "70B on 64 ranks, simulate, 1 step": (HERE.with_name("simulate_llama.py"), "70b"),
        "70B on 64 ranks, torchmem run, 3 steps": (*run, *seventy, HERE, "shard"),
    }
    with tempfile.TemporaryDirectory() as folder:
        timed(folder, HERE, "write_checkpoint", "llama")  # This also warms the disk's cache.
        results = {name: timed(folder, *command) for name, command in commands.items()}
    rows = [[name, *result] for name, result in results.items()]
    print(tabulate(rows, ["", "s", "CPU s", "GiB"], floatfmt=".1f"))
    bare, seven, simulated, seventy = (seconds for seconds, _, _ in results.values())
    print(
        f"\n7B: {seven / bare:.2f} of the bare time; 70B: {seventy / simulated:.2f} of simulate's"
    )
    return seven > 3 * bare or seventy > simulated


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(main())
    {one.__name__: one for one in (fine_tune, shard, write_checkpoint)}[sys.argv[1]](*sys.argv[2:])
