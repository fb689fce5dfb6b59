"""Computing values changes no figure."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.cuda


def test_the_allocator_and_the_recorder_see_the_same_with_and_without_values():
    environment = {name: os.environ[name] for name in os.environ.keys() - {"PYTEST_TORCHMEM_GPU"}}
    command = [sys.executable, "-m", "tests.virtual_gpu.values.workloads"]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    without, with_values = json.loads(printed)
    assert with_values == without
