"""The profilers as methods of the fixture."""

import pytest


@pytest.mark.parametrize(
    ("call", "row"),
    [
        ("profile_layers(model, paths='0')", "0 (Linear) *"),
        ("profile_lines(events='line')", "*+1.0 KiB*kept = model(batch)"),
        ("capture_activations(model, max_layers=1)", "0.out.0 *1.0 KiB"),
    ],
)
def test_a_failing_test_shows_the_table_and_no_time_reaches_the_baseline(pytester, call, row):
    pytester.makepyfile(
        test_it=f"""
        import os, torch

        def test_it(torchmem):
            model, batch = torch.nn.Sequential(torch.nn.Linear(4, 256)), torch.ones(1, 4)
            with torchmem.measure(), torchmem.{call}:
                kept = model(batch)
            assert not os.path.exists("baselines")
        """
    )
    pytester.runpytest("--torchmem-update").assert_outcomes(passed=1)
    assert "time" not in (pytester.path / "baselines/test_it.json").read_text()
    result = pytester.runpytest("--torchmem")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*Captured torchmem call*", row])


def test_a_budget_on_rss_catches_memory_that_is_no_tensor(pytester):
    pytester.makepyfile(
        """
        import numpy, pytest

        @pytest.mark.memory_budget(peak=0, rss="32 MiB")
        @pytest.mark.parametrize("mebibytes", [1, 64])
        def test_it(mebibytes):
            array = numpy.ones(mebibytes * 2**17)
            assert array.all()
        """
    )
    result = pytester.runpytest()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["rss over budget: * > 32.0 MiB*"])
