"""Through the fixture, a graph's totals meet budgets and baselines."""

import json

TEST = """
import os, pytest, torch

@pytest.mark.memory_budget(flops_forward=2 * 64 * 64 * 64)
def test_net(torchmem):
    model = torch.nn.Sequential(torch.nn.Linear(64, int(os.environ["WIDTH"]), device="meta"))
    torchmem.profile_graph(model, torch.randn(64, 64))
    torchmem.profile_graph(model, torch.randn(1, 64))
"""


def test_budgets_and_baselines(pytester, monkeypatch):
    pytester.makepyfile(test_net=TEST)
    monkeypatch.setenv("WIDTH", "32")
    pytester.runpytest("--torchmem-update").assert_outcomes(passed=1)
    baseline = json.dumps(json.loads((pytester.path / "baselines/test_net.json").read_text()))
    assert '"graph-2"' in baseline
    assert f'"flops_forward": {2 * 64 * 64 * 32}' in baseline
    pytester.runpytest("--torchmem").assert_outcomes(passed=1)

    monkeypatch.setenv("WIDTH", "64")
    pytester.runpytest().assert_outcomes(passed=1)
    result = pytester.runpytest("--torchmem")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*regressed*", "*0 (Linear)*"])

    monkeypatch.setenv("WIDTH", "65")
    result = pytester.runpytest()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*flops_forward*budget*"])
