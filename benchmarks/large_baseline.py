"""The time to read and to write a large baseline file, beside that of json.loads.

python benchmarks/large_baseline.py [--tests 2500]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pytest_torchmem.baselines.entries import Entry, EntryKey, LayerEntry
from pytest_torchmem.baselines.store import BaselineStore


def seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=2500)
    amounts = {"calls": 1, "weights": 4096, "activations": 65536, "peak": 69632}
    settings = {"dtype": "float32", "kernel_size": [3, 3]}
    # No two layers are alike, or they would share a row.
    layers = {
        f"blocks.{n}.conv": LayerEntry("Conv2d", settings, amounts | {"flops": 10**9 + n})
        for n in range(100)
    }
    entry = Entry({"peak": 2**30}, layers, {})
    keys = [EntryKey(f"test_step[{n}]", "step", "cpu") for n in range(parser.parse_args().tests)]
    with tempfile.TemporaryDirectory() as name:
        path, store = Path(name, "a.json"), BaselineStore(Path(name))
        write = seconds(lambda: store.apply(path.name, dict.fromkeys(keys, entry), set(), None))
        plain = seconds(lambda: json.loads(path.read_bytes()))
        read = seconds(lambda: store.tests(path.name))
        print(f"{path.stat().st_size / 2**20:.0f} MiB: json.loads takes {plain:.2f} s")
        print(f"reading takes {read / plain:.1f} times that, and writing {write / plain:.1f} times")


if __name__ == "__main__":
    main()
