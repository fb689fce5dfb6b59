"""The examples pass against the committed baselines, and fail when their faults are planted."""

import shutil

import pytest


@pytest.fixture
def examples(pytester, pytestconfig):
    for folder in ("examples", "baselines"):
        shutil.copytree(pytestconfig.rootpath / folder, pytester.path / folder)
    pytester.makeini("[pytest]")
    return lambda *options: pytester.runpytest("examples", *options)


def test_they_match_their_baselines_exactly(examples):
    result = examples("--torchmem", "--torchmem-tolerance=0")
    assert result.ret == 0
    result.stdout.re_match_lines([r"\d+ unchanged, 3 not compared$"])


def test_planted_faults_fail_until_they_are_accepted(examples, monkeypatch):
    monkeypatch.setenv("PLANT_REGRESSION", "1")
    # No update accepts a step that is over its budget.
    ignored = "--ignore=examples/test_llama_on_a_gpu.py --ignore=examples/test_advice.py"
    monkeypatch.setenv("PYTEST_ADDOPTS", ignored)
    result = examples("--torchmem")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*layer changed: top.0 (Conv2d): stride [[]2, 2] -> [[]1, 1]"])
    result.stdout.fnmatch_lines(["  head (Head)*", "*aten::tanh*models.py:*torch.tanh(*"])
    assert examples("--torchmem-update").ret == 0
    assert examples("--torchmem").ret == 0


def test_a_step_over_its_budget_is_told_how_to_get_under_it(examples, monkeypatch):
    monkeypatch.setenv("PLANT_REGRESSION", "1")
    result = examples("-k", "test_advice and test_train_step")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*less peak: Call each of blocks.0-3 (Block) through*"])
