"""`torchmem fit`, from end to end. tests/programs/test_search.py has the choice of numbers."""

import re

import pytest

from tests.support.programs import torchmem, usable, write_script
from tests.support.sizes import GiB, MiB

pytestmark = pytest.mark.cuda(virtual=True)


def fit(folder, source):
    write_script(folder, "import sys\nn = int(sys.argv[1].removeprefix('--n='))\n" + source)
    ran = torchmem(folder, "fit", "--gpu", "t4", "train.py", "--n={}")
    tried = re.findall(r"run \d+, with (\d+): (fits|does not fit|the program)", ran.stderr)
    return ran, {int(number): result for number, result in tried}


def taking(size):
    return f"import torch\nkept = torch.empty({size}, dtype=torch.uint8, device='cuda')\n"


@pytest.mark.sweep
def test_it_finds_a_number_of_billions_to_the_byte(tmp_path):
    ran, tried = fit(tmp_path, taking("n") + "print('noise')")
    assert (ran.status, ran.stdout) == (0, f"{usable('t4') // (2 * MiB) * 2 * MiB}\n")
    assert len(tried) <= 8


@pytest.mark.sweep
def test_it_finds_the_length_at_which_attention_runs_out(tmp_path):
    source = """
import torch
with torch.device("cuda"):
    layers = torch.nn.ModuleList(torch.nn.Linear(4096, 4096) for _ in range(6))
    x = torch.randn(8, n, 4096)
for layer in layers:
    x = (layer(x) @ x.mT).softmax(-1) @ x
x.sum().backward()
"""
    ran, tried = fit(tmp_path, source)
    largest = int(ran.stdout)
    assert (tried[largest], tried[largest + 1], len(tried) <= 8) == ("fits", "does not fit", True)
    # Each layer keeps its scores, its projection and its result; backward adds a little.
    assert 0.6 < 6 * 8 * largest * (largest + 2 * 4096) * 4 / usable("t4") < 1


def test_it_says_if_even_one_does_not_fit(tmp_path):
    ran, tried = fit(tmp_path, taking(f"{20 * GiB} + n"))
    assert (ran.status, ran.stdout, tried) == (1, "", {1: "does not fit"})
    assert "even 1 does not fit t4." in ran.stderr


@pytest.mark.sweep
def test_it_says_if_memory_does_not_grow(tmp_path):
    ran, tried = fit(tmp_path, taking(GiB))
    assert (ran.status, ran.stdout, len(tried) <= 8) == (2, "", True)
    assert "memory does not grow with the number" in ran.stderr


def test_a_failure_of_the_program_is_shown_and_is_no_answer(tmp_path):
    ran, _ = fit(tmp_path, "print('loading')\nraise ValueError('no data')")
    assert (ran.status, ran.stdout) == (2, "")
    for text in ("loading", "ValueError: no data", "no verdict: train.py --n=1 failed"):
        assert text in ran.stderr
