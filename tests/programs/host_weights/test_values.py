"""The program's data on the host stays true. This needs no GPU, real or virtual."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchmem run needs Linux")
CASES = Path(__file__).with_name("value_cases.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    command = [sys.executable, CASES, "results.json"]
    subprocess.run(command, cwd=folder, env=environment(), check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


def test_every_case_gives_what_torch_gives(results):
    assert results["cases"] == CASES.read_text().count("@case")
    assert not results["problems"], "\n".join(results["problems"].values())


def test_the_large_tensors_of_the_cases_are_deferred(results):
    assert results["deferred"] == [True, True, False]


def test_an_export_that_is_over_keeps_no_later_tensor_from_being_deferred(results):
    assert results["deferred_after_exports"] == [True] * 100


def test_data_is_computed_before_a_fork_and_weights_are_not(results):
    assert results["resident_after_fork"] == [True, False]


def test_two_deferred_draws_are_independent(results):
    # Of 4096 * 4096 pairs of 24-bit numbers, about one is equal by chance.
    assert results["shared_numbers"] < 16


def test_a_read_through_a_pointer_is_reported(results):
    is_zero, lines = results["made_up"]["pointer"]
    assert is_zero
    assert len(lines) == 1


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("costly", "total = too_costly[0].abs().sum()"),
        ("saved", 'torch.save(nn.Linear(*SHAPE).weight, "weights.pt")'),
        ("streamed", "torch.save(nn.Linear(*SHAPE).weight, file)"),
    ],
)
def test_zeros_in_place_of_weights_are_reported_with_their_line(results, name, line):
    assert results["made_up"][name] == [True, [line]]
