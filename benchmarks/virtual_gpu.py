"""What the virtual GPU costs: starting it, and a measured training step of a large Llama.

    python benchmarks/virtual_gpu.py

Each row is a process of its own. Times are CPU times. Fails if starting adds 1 s or more to
importing torch, if the 7B step takes over half the time that it does under `simulate` or over
1.5 GiB, or if the 70B step takes over 3 GiB.
"""

import resource
import subprocess
import sys
import time
from contextlib import nullcontext

from tabulate import tabulate

GiB = 2**30


def start(way):
    began = time.process_time()
    if way == "virtual":
        from pytest_torchmem import use_virtual_gpu

        use_virtual_gpu("h200")
    import torch  # noqa: F401

    return time.process_time() - began


def llama(way, size):
    """The time from building the model to the end of its first step."""
    from pytest_torchmem import Gpu, use_virtual_gpu

    gpu = Gpu("large enough for 70B", "1 TiB", (9, 0)) if size == "70b" else "h200"
    if way == "virtual":
        use_virtual_gpu(gpu)
    import torch
    from simulate_llama import SEVENTY, train
    from transformers import LlamaConfig, LlamaForCausalLM

    from pytest_torchmem import simulate

    config = LlamaConfig(**SEVENTY) if size == "70b" else LlamaConfig()
    torch.set_default_dtype(torch.bfloat16)
    began = time.process_time()
    with simulate(gpu) if way == "simulated" else nullcontext():
        with torch.device("cuda"):
            model = LlamaForCausalLM(config)
        train(model)
    return time.process_time() - began


def in_a_new_process(*arguments):
    """Seconds, and the most bytes of host memory."""
    printed = subprocess.check_output([sys.executable, __file__, *arguments])
    return tuple(map(float, printed.split()[-2:]))


def main():
    runs = {
        "import torch": ("start", "bare"),
        "the same, with a virtual GPU": ("start", "virtual"),
        "7B, simulated": ("llama", "simulated", "7b"),
        "7B, virtual": ("llama", "virtual", "7b"),
        "70B, virtual": ("llama", "virtual", "70b"),
    }
    # The best of two, so that neither the first build nor a cold disk counts.
    results = {name: min(in_a_new_process(*run) for _ in range(2)) for name, run in runs.items()}
    rows = [[name, seconds, size / GiB] for name, (seconds, size) in results.items()]
    print(tabulate(rows, ["", "s", "GiB"], floatfmt=".2f"))
    bare, started, simulated, seven, seventy = results.values()
    added, share = started[0] - bare[0], seven[0] / simulated[0]
    print(f"\nstarting adds {added:.2f} s; the 7B step takes {share:.2f} of simulate's time")
    return added >= 1 or share > 0.5 or seven[1] > 1.5 * GiB or seventy[1] > 3 * GiB


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(main())
    seconds = {"start": start, "llama": llama}[sys.argv[1]](*sys.argv[2:])
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10)
