"""A 7B Llama through ``profile_graph``: python benchmarks/graph_7b.py [--fake]

Time and memory are the whole process's, imports included. Fails above 30 s or 1 GiB, or if the
FLOPs differ from those worked out from the architecture.
"""

import resource
import sys
import time

import psutil
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import LlamaConfig, LlamaForCausalLM

from pytest_torchmem import profile_graph

LAYERS, WIDTH, HIDDEN, VOCABULARY, TOKENS = 32, 4096, 11008, 32000, 2048


def main():
    config = LlamaConfig(
        num_hidden_layers=LAYERS, hidden_size=WIDTH, intermediate_size=HIDDEN, vocab_size=VOCABULARY
    )
    with (
        FakeTensorMode(allow_non_fake_inputs=True) if "--fake" in sys.argv else torch.device("meta")
    ):
        model = LlamaForCausalLM(config)
        tokens = torch.zeros(1, TOKENS, dtype=torch.long)
    start = time.perf_counter()
    graph = profile_graph(model, tokens)
    own_seconds = time.perf_counter() - start
    seconds = time.time() - psutil.Process().create_time()
    # Linux counts in KiB, and macOS in bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 2**10

    linear = 2 * TOKENS * WIDTH * (LAYERS * (4 * WIDTH + 3 * HIDDEN) + VOCABULARY)
    attention = LAYERS * 2 * 2 * TOKENS * TOKENS * WIDTH
    # Fused attention computes its scores again in the backward pass.
    expected = linear + attention, 2 * linear + 5 * attention // 2
    found = graph.flops_forward, graph.flops_backward

    print(f"parameters      {graph.measurement.weights // 4:,}")
    print(f"nodes           {len(graph.nodes):,}")
    print(f"flops_forward   {found[0]:,} (expected {expected[0]:,})")
    print(f"flops_backward  {found[1]:,} (expected {expected[1]:,})")
    print(f"time            {seconds:.1f} s, of which profile_graph {own_seconds:.1f} s")
    print(f"peak RSS        {peak / 2**20:.0f} MiB")
    return 0 if found == expected and seconds < 30 and peak < 2**30 else 1


if __name__ == "__main__":
    sys.exit(main())
