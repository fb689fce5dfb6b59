"""A real suite under --torchmem-all, beside what Python's tracing and torch's profiler alone cost.

    cd some-project && python path/to/benchmarks/real_suite.py PYTEST_ARGUMENTS...

It gives CPU times, the best of a few rounds. The baselines that it compares with are temporary.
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
ROUNDS = 2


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
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    outcome = output.splitlines()[-1].rpartition(" in ")[0]
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, outcome


def main():
    with tempfile.TemporaryDirectory() as folder:
        measuring = ["--torchmem-all", f"--torchmem-baseline-dir={folder}"]
        run([*measuring, "--torchmem-update"])  # Python also compiles its bytecode now.
        kinds = {
            "bare": ([],),
            "an empty tracer": (["-p", "real_suite"], "tracer"),
            "that and the profiler": (["-p", "real_suite"], "profiler"),
            "--torchmem-all": (measuring,),
        }
        rounds = [{name: run(*how) for name, how in kinds.items()} for _ in range(ROUNDS)]
    best = {name: min(one[name] for one in rounds) for name in kinds}
    rows = [[name, s, s / best["bare"][0], outcome] for name, (s, outcome) in best.items()]
    print(tabulate(rows, ["run", "s", "ratio", "outcome"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
