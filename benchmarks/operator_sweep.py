"""Runs every operator of torch's OpInfo database on the virtual GPU, forward and backward.

    pip install expecttest && python benchmarks/operator_sweep.py

It exits with 1 if an operator crashes the process, hangs, or asks for a garbage size.
"""

import argparse
import collections
import ctypes
import faulthandler
import itertools
import json
import re
import subprocess
import sys
import tempfile
import warnings

from pytest_torchmem import use_virtual_gpu
from pytest_torchmem.virtual_gpu import library

# The samples are tiny, so only a size that nobody computed comes near this.
GARBAGE_SIZE = 1 << 30
GARBAGE_ERROR = re.compile(r"out of memory|negative dimension|size calculation overflow|bad_alloc")
FAULTS = ("crashed or hung", "asked for a garbage size")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", default="h100-80gb")
    parser.add_argument("--match", default="", help="a pattern for the names of operators")
    parser.add_argument("--samples", type=int, default=4, help="for each operator and dtype")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--value-limit", type=int, help="a low one makes the samples large")
    parser.add_argument("--worker", nargs=2, metavar=("FIRST", "LOG"), help=argparse.SUPPRESS)
    return parser.parse_args()


def spoil_free_memory(torch):
    """Fresh pages hold zeros, which would pass for a size that a kernel should have written."""
    torch.cuda.empty_cache()
    torch.empty(1, device="cuda")
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                ctypes.memset(address, 0x01, min(block["size"], 1 << 20))
            address += block["size"]


def run_sample(torch, operator, sample):
    """Returns whether there was a backward pass."""
    result = operator(sample.input, *sample.args, **sample.kwargs)
    outputs = [
        one if one.layout == torch.strided else one.to_dense()
        for one in torch.utils._pytree.tree_leaves(result)
        if isinstance(one, torch.Tensor) and one.requires_grad
    ]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(one) for one in outputs])
    return bool(outputs)


def run_operator(torch, operator, options):
    supported = operator.supported_dtypes("cuda")
    dtypes = [getattr(torch, name) for name in options.dtypes if getattr(torch, name) in supported]
    found = {"forward": 0, "backward": 0, "errors": []}
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for dtype in dtypes or sorted(supported, key=str)[:1]:
        grad = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cuda")
        try:
            samples = operator.sample_inputs("cuda", dtype, requires_grad=grad)
            samples = list(itertools.islice(samples, 10 * options.samples))
        except Exception as error:
            samples = []
            found["errors"].append(f"while making samples: {error!r}")
        # The first samples are mostly empty tensors and scalars.
        for sample in samples[:: -max(1, len(samples) // options.samples)][: options.samples]:
            spoil_free_memory(torch)
            try:
                found["backward"] += run_sample(torch, operator, sample)
                found["forward"] += 1
            except Exception as error:
                found["errors"].append(repr(error))
    too_large = torch.cuda.max_memory_allocated() - before > GARBAGE_SIZE
    if too_large or any(map(GARBAGE_ERROR.search, found["errors"])):
        found["outcome"] = "asked for a garbage size"
    elif found["errors"]:
        found["outcome"] = "raised an error"
    else:
        found["outcome"] = "ran" if found["forward"] else "had no sample for CUDA"
    return found | {"unmodelled": library.take_unmodelled_calls()}


def work(options):
    """Logs each operator before and after it runs, so that a crash has a name."""
    use_virtual_gpu(options.gpu, value_limit=options.value_limit)
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    operators = [one for one in op_db if re.search(options.match, one.full_name)]
    first, path = options.worker
    with open(path, "a", buffering=1) as log:
        for index, operator in list(enumerate(operators))[int(first) :]:
            entry = {"index": index, "name": operator.full_name, "outcome": "crashed or hung"}
            print(json.dumps(entry), file=log)
            faulthandler.dump_traceback_later(120, exit=True)
            print(json.dumps(entry | run_operator(torch, operator, options)), file=log)


def sweep():
    results = {}
    with tempfile.NamedTemporaryFile("r") as log:
        while True:
            first = len(results)
            worker = [sys.executable, *sys.argv, "--worker", str(first), log.name]
            status = subprocess.run(worker).returncode
            results |= {entry["index"]: entry for entry in map(json.loads, log.readlines())}
            if status == 0:
                return list(results.values())
            if len(results) == first:
                sys.exit(f"A worker ended with status {status} outside any operator.")


def report(results):
    for entry in results:
        if entry["outcome"] != "ran":
            error = next(iter(entry.get("errors", [])), "")
            print(f"{entry['name']} {entry['outcome']} {error[:200]}")
    unmodelled = sorted({name for entry in results for name in entry.get("unmodelled", [])})
    print(f"\nReported as unmodelled: {', '.join(unmodelled)}\n")
    forward, backward = (sum(one.get(key, 0) for one in results) for key in ("forward", "backward"))
    print(f"{len(results)} operators; {forward} samples ran, {backward} of them also backward")
    counts = collections.Counter(entry["outcome"] for entry in results)
    for outcome in dict.fromkeys(("ran", *counts, *FAULTS)):
        print(f"{counts[outcome]:5} {outcome}")
    return any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    arguments = parse_arguments()
    sys.exit(work(arguments) if arguments.worker else report(sweep()))
