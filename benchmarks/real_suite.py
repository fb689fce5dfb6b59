"""A real suite under --torchmem-all, beside what Python's tracing and torch's profiler alone cost.

    cd some-project && python path/to/benchmarks/real_suite.py PYTEST_ARGUMENTS...

It gives CPU times, and writes no baseline.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from tabulate import tabulate

FLOOR = "TORCHMEM_BENCHMARK_FLOOR"


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """As a plugin: a tracer that does nothing, and perhaps a profiler that nobody reads."""
    from pytest_torchmem.torch_compat import profiler

    if with_profiler := os.environ[FLOOR] == "profiler":
        profiler.start(True)
    sys.settrace(lambda frame, event, argument: None)
    try:
        return (yield)
    finally:
        sys.settrace(None)
        if with_profiler:
            profiler.stop()


def run(flags, floor=""):
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", "-q", *sys.argv[1:], *flags]
    environment = os.environ | {FLOOR: floor, "PYTHONPATH": path}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    outcome = output.splitlines()[-1].rpartition(" in ")[0]
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, outcome


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "bare": run([]),
            "an empty tracer": run(["-p", "real_suite"], "tracer"),
            "that and the profiler": run(["-p", "real_suite"], "profiler"),
            "--torchmem-all": run(["--torchmem-all", f"--torchmem-baseline-dir={folder}"]),
        }
    rows = [[name, s, s / runs["bare"][0], outcome] for name, (s, outcome) in runs.items()]
    print(tabulate(rows, ["run", "s", "ratio", "outcome"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
