"""What torch's profiler costs before any of our code runs, and what a native recorder would.

    python benchmarks/floors.py

It needs a C++ compiler, as `c++` or in CXX, and Linux.
"""

import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import overhead
import scale
import torch
from tabulate import tabulate

from pytest_torchmem import measure
from pytest_torchmem.torch_compat import profiler

NODES = 100_000


def build(folder):
    root, library = Path(torch.__file__).parent, Path(folder, "recorder.so")
    source = Path(__file__).with_name("native_recorder.cpp")
    # Without NDEBUG, RecordFunction has other fields than it has in torch's own build.
    flags = ["-O2", "-DNDEBUG", "-std=c++20", "-shared", "-fPIC"]
    flags += [f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    compiler, start = os.environ.get("CXX", "c++"), time.perf_counter()
    subprocess.run([compiler, *flags, source, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    print(f"the native recorder took {time.perf_counter() - start:.0f} s to build\n")
    return str(library)


def natively(library, step):
    recorder = ctypes.CDLL(library)
    recorder.stop.restype, recorder.data.restype = ctypes.c_int64, ctypes.c_void_p
    recorder.start()
    step()
    count = recorder.stop()
    # As far as Python tuples, which the analysis would need.
    numbers = iter((ctypes.c_int64 * count).from_address(recorder.data())[:])
    events = list(zip(numbers, numbers, numbers, strict=True))
    assert events


def profiled(shapes, step):
    profiler.start(shapes)
    step()
    profiler.stop()


def measured(step):
    with measure():
        step()


def recorders(library):
    return {
        "ours": measured,
        "profiler": partial(profiled, True),
        "profiler, no shapes": partial(profiled, False),
        "native": partial(natively, library),
    }


def on_step(record):
    return lambda model, optimizer, step: record(step)


def shares_of_the_pair(library):
    rows, alone = [], list(recorders(library))[1:]
    runs = [overhead.bare, overhead.the_pair, overhead.ours]
    runs += [on_step(recorders(library)[name]) for name in alone]
    for name, (make, repeats) in overhead.CASES.items():
        bare, pair, *times = overhead.best_times(runs, repeats, *overhead.training(make))
        rows.append([name, *(f"{(t - bare) / (pair - bare):.2f} ({t / bare:.2f})" for t in times)])
    print("added time as a share of the pair's (and the step's time against the bare one)")
    print(tabulate(rows, ["step", "ours", *alone]))


def memory_of(library, name):
    if name == "ours":
        measured(scale.one_backward(NODES))
    else:
        # Only the backward pass, since we read the forward pass in chunks.
        x = torch.ones(16, requires_grad=True)
        for _ in range(NODES):
            x = x.tanh()
        recorders(library).get(name, lambda step: step())(x.sum().backward)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def memory_of_one_backward(library):
    def mib(name):
        return int(subprocess.check_output([sys.executable, __file__, json.dumps([library, name])]))

    bare = mib("bare")
    rows = [[name, mib(name) - bare] for name in recorders(library)]
    print(f"\n{tabulate(rows, [f'one backward pass of {NODES:,} nodes', 'added MiB'])}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        library = build(folder)
        memory_of_one_backward(library)
        print()
        shares_of_the_pair(library)


if __name__ == "__main__":
    # The allocator would warn of each free of a tensor that is older than the recording.
    profiler.cpp_log_level().value = profiler.ERRORS_ONLY
    memory_of(*json.loads(sys.argv[1])) if sys.argv[1:] else main()
