"""The program's data on the host stays true. This needs no GPU, real or virtual."""

import json
import subprocess
import sys

import pytest

from tests.programs.host_weights import value_cases
from tests.support.programs import environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchmem run needs Linux")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    command = [sys.executable, value_cases.__file__, "results.json"]
    subprocess.run(command, cwd=folder, env=environment(), check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


def test_every_case_gives_what_torch_gives(results):
    assert results["problems"] == dict.fromkeys(value_cases.CASES)


def test_the_large_tensors_of_the_cases_are_deferred(results):
    assert results["deferred"] == [True, True, False]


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
