"""Deferring work on the host changes nothing on the GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cuda(virtual=True)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allocations")
    command = [sys.executable, Path(__file__).with_name("allocation_cases.py"), "results.json"]
    subprocess.run(command, cwd=folder, check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", ["copies", "training", "files"])
def test_the_allocator_gets_the_same_calls(results, name):
    assert results["plain"][name]
    assert results["deferred"][name] == results["plain"][name]


def test_small_tensors_on_the_gpu_still_get_true_values(results):
    assert results["small_values"] == [2**19 * (2**19 - 1) // 2, 2 * 1040 * 3, 1040 * 1040 * 2]
    assert results["reads"] == 0
