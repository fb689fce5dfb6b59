"""A real suite under --torchmem-all, beside what Python's tracing and torch's profiler alone cost.

    cd some-project && python path/to/benchmarks/real_suite.py PYTEST_ARGUMENTS...

It gives CPU times, the best of a few rounds. The baselines that it compares with are temporary.
"""

import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from tabulate import tabulate

FLOOR = "TORCHMEM_BENCHMARK_FLOOR"
ROUNDS = 2


@contextmanager
def tracer():
    sys.settrace(lambda frame, event, argument: None)
    try:
        yield
    finally:
        sys.settrace(None)


@contextmanager
def monitor():
    """It hears of each function once, which is the least that sys.monitoring can cost."""
    monitoring, tool = sys.monitoring, 4
    monitoring.use_tool_id(tool, __name__)
    monitoring.register_callback(tool, monitoring.events.PY_START, lambda *_: monitoring.DISABLE)
    monitoring.set_events(tool, monitoring.events.PY_START)
    try:
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)


@contextmanager
def tracer_and_profiler():
    from pytest_torchmem.torch_compat import profiler

    profiler.start(True)
    try:
        with tracer():
            yield
    finally:
        profiler.stop()


FLOORS = {"an empty sys.monitoring tool": monitor} if sys.version_info >= (3, 12) else {}
FLOORS |= {"an empty tracer": tracer, "that, and a profiler that nobody reads": tracer_and_profiler}


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """This file is also the plugin that runs each test on a floor."""
    with FLOORS[os.environ[FLOOR]]():
        return (yield)


def run(flags, floor=""):
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", "-q", *sys.argv[1:], *flags]
    environment = os.environ | {FLOOR: floor, "PYTHONPATH": path, "PYTHONHASHSEED": "0"}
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
            **{floor: (["-p", "real_suite"], floor) for floor in FLOORS},
            "--torchmem-all": (measuring,),
        }
        rounds = [{name: run(*how) for name, how in kinds.items()} for _ in range(ROUNDS)]
    best = {name: min(one[name] for one in rounds) for name in kinds}
    rows = [[name, s, s / best["bare"][0], outcome] for name, (s, outcome) in best.items()]
    print(tabulate(rows, ["run", "s", "ratio", "outcome"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
