"""``--torchmem-world-size``, and code for torchrun that is run without it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings
from tests.plugin.project import Project

pytestmark = pytest.mark.cuda
HERE = Path(__file__).parent


def test_collectives_and_training_as_rank_0_of_4():
    cases = [str(path) for path in sorted(HERE.glob("*_cases.py"))]
    flags = "--torchmem-gpu=a100-80gb", "--torchmem-world-size=4", "-pno:cacheprovider"
    command = [sys.executable, "-m", "pytest", *flags, *cases]
    environment = os.environ | {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rank 0 of 4, without NCCL's buffers" in done.stdout


@pytest.mark.sweep
def test_each_world_size_has_its_own_baseline(pytester, monkeypatch):
    project = Project(pytester, monkeypatch)
    project.file("pytest.ini", "[pytest]\ntorchmem_gpu = t4\ntorchmem_world_size = 16")
    project.write("""
        import os

        @pytest.mark.torchmem
        def test_a():
            torch.empty(2**20 // int(os.environ["WORLD_SIZE"]), device="cuda")
    """)
    for flags in ["--torchmem-world-size=1"], ["--torchmem-prune"]:
        project.pytester.runpytest_subprocess("--torchmem-update", *flags).assert_outcomes(passed=1)
    entries = project.tests()["test_a"].items()
    peaks = {name: entry["virtual:t4"]["figures"]["peak"] for name, entry in entries}
    assert peaks == {"step": 4 * 2**20, "step (rank 0 of 16)": 4 * 2**20 // 16}


def test_a_large_job_has_nodes_of_eight():
    variables = VirtualGpuSettings.parse("t4", 64).torchrun_variables()
    assert (variables["LOCAL_WORLD_SIZE"], variables["GROUP_WORLD_SIZE"]) == ("8", "8")


def test_without_a_world_size_the_error_says_how_to_give_one():
    with pytest.raises(ValueError, match=r"RANK expected.*--world-size N"):
        torch.distributed.init_process_group("nccl")
