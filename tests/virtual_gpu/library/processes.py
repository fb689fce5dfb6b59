"""Runs code in a process that has the stand-in alone, and so computes no values."""

import os
import subprocess
import sys
from textwrap import dedent

MIB, GIB = 1 << 20, 1 << 30
TOTAL, CONTEXT = 160 * GIB, 512 * MIB

IMPORTS = f"""
import ctypes, os, pytest, sys
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.virtual_gpu.library import *
MIB, GIB, TOTAL, CONTEXT = {MIB}, {GIB}, {TOTAL}, {CONTEXT}
"""


def start(source, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_TORCHMEM_")}
    return subprocess.Popen(
        [sys.executable, "-c", IMPORTS + dedent(source)],
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()


def run_on_gpu(source, *, capability=(8, 0), count=1, before="", **variables):
    load = f"load(DeviceProperties('Test GPU', TOTAL, CONTEXT, {capability}, 108, {count}))"
    return output_of(start(f"{dedent(before)}\n{load}\n{dedent(source)}", **variables))
