"""Runs the torchmem command as a user would, in a folder of the test's."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

from pytest_torchmem.gpus import GPUS

COMMAND = [sys.executable, "-m", "pytest_torchmem"]


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def verdict(self):
        (run,) = self.report["runs"]
        return run

    @property
    def figures(self):
        (measurement,) = self.report["measurements"]
        return measurement["figures"]

    @property
    def note_codes(self):
        (measurement,) = self.report["measurements"]
        return measurement["note_codes"]


def usable(gpu):
    return GPUS[gpu].usable


def environment(**changes):
    """Without the virtual GPU that the tests themselves run on."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTEST_TORCHMEM_GPU"}
    # On a GPU, transformers would download kernels.
    return kept | {"USE_HUB_KERNELS": "NO"} | changes


def torchmem(folder, *arguments, env=None, stdin=""):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=folder,
        env=environment(**env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )
    return Ran(done.returncode, done.stdout, done.stderr, None)


def write_script(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source))


def run_script(folder, source, *arguments, gpu="rtx-4090", options=(), env=None):
    """`torchmem run` on this source, with its JSON report. That is not left in the folder."""
    write_script(folder, source)
    report = folder.parent / f"{folder.name}-report.json"
    ours = ("--gpu", gpu, "--report", report, *options)
    ran = torchmem(folder, "run", *ours, "train.py", *arguments, env=env)
    ran.report = json.loads(report.read_text()) if report.exists() else None
    return ran


def python(folder, source, *arguments):
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment(), text=True)
