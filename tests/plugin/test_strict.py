import pytest

from tests.plugin.project import measured, prose_of, summary_of


def test_having_no_baselines_fails(project):
    project.write(measured("test_a") + "def test_plain(): pass")
    result = project.run("--torchmem-strict")
    result.assert_outcomes(passed=1, failed=1)
    assert "no baseline for 'step' on cpu, which --torchmem-strict requires" in prose_of(result)

    unmeasured = project.run("--torchmem-strict", "-k", "plain")
    assert unmeasured.ret == pytest.ExitCode.TESTS_FAILED
    assert summary_of(unmeasured)[-1] == "ERROR: --torchmem-strict: baselines has no baselines."

    project.follow_advice(result)
    assert project.run("--torchmem-strict").ret == 0
    assert project.run("--torchmem-strict", "-k", "plain").ret == 0


def test_an_improvement_fails_until_it_is_recorded(project):
    project.write(measured("test_a"))
    project.record()
    result = project.run("--torchmem-strict", kib=50)
    result.stdout.fnmatch_lines(["peak improved: 100.0 KiB -> 50.0 KiB (-50.0%, tolerance 1%)"])
    project.follow_advice(result, kib=50)
    assert project.run("--torchmem-strict", kib=50).ret == 0


def test_a_stale_entry_fails_the_run_until_it_is_pruned(project):
    project.write(measured("test_a"))
    gone = project.write(measured("test_b"), "test_gone.py")
    project.record()
    gone.unlink()
    result = project.run("--torchmem-strict")
    result.assert_outcomes(passed=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert "test_gone.json: test_b on cpu" in summary_of(result)
    assert "there are stale" in project.run("--torchmem-strict", "--no-summary").stderr.str()
    assert project.run("--torchmem-strict", "--torchmem-prune").ret == 0
    assert project.run("--torchmem-strict").ret == 0
