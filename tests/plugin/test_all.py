"""--torchmem-all."""

import pytest

from tests.plugin.project import failed_tests, measured, prose_of, summary_of

PLAIN = "def test_plain(): allocate()\n"
PROFILED = "def test_plain():\n    with torch.autograd.profiler.profile(): allocate()\n"


def test_every_test_with_a_tensor_is_gated(project):
    project.write(PLAIN + "def test_no_tensor(): pass\n" + measured("test_marked"))
    project.record("--torchmem-all")
    assert project.peaks() == {"test_plain": 100, "test_marked": 100}
    result = project.run("--torchmem-all", kib=200)
    assert failed_tests(result) == {"test_plain", "test_marked"}
    project.follow_advice(result, kib=200)
    assert project.peaks() == {"test_plain": 200, "test_marked": 200}


def test_measuring_all_changes_no_outcome(project):
    project.write("""
        import sys

        def test_fails(): assert allocate() is None
        def test_skips(): pytest.skip(str(allocate().shape))

        @pytest.mark.xfail(strict=True)
        def test_passes_but_must_not(): allocate()

        def test_mocks(monkeypatch):
            allocate()
            monkeypatch.setitem(sys.modules, "torch", None)
            monkeypatch.setattr("json.dumps", None)
            monkeypatch.setattr("pathlib.Path.read_bytes", None)
    """)
    for flags in ([], ["--torchmem-all", "--torchmem-update"], ["--torchmem-all"]):
        project.run(*flags).assert_outcomes(passed=1, failed=2, skipped=1)
    assert project.peaks() == {"test_mocks": 100}


def test_a_mocked_file_system_does_not_open_the_gate(project):
    project.write(PLAIN)
    project.record("--torchmem-all")
    project.write("""
        def test_new(monkeypatch):
            monkeypatch.setattr("pathlib.Path.rglob", lambda *_: [])
            allocate()
    """)
    assert "no baseline for 'step' on cpu" in prose_of(project.run("--torchmem-all"))


def test_what_cannot_be_measured_passes_and_is_listed(project):
    project.write(PROFILED + "def test_idle(torchmem): allocate()")
    result = project.run("--torchmem-all")
    result.assert_outcomes(passed=2)
    assert summary_of(result)[1:] == [
        "1 not measured: it requests the torchmem fixture, and measures nothing with it.",
        "test_net.py::test_idle",
        "1 not measured: it runs a profiler of its own.",
        "test_net.py::test_plain",
    ]


@pytest.mark.parametrize("fixtures", ["request, torchmem", "request"])
def test_a_test_with_the_fixture_has_only_its_own_measurements(project, fixtures):
    project.write(f"""
        def test_a({fixtures}):
            allocate(900)
            with request.getfixturevalue("torchmem").measure():
                allocate()
    """)
    project.record("--torchmem-all")
    assert project.peaks() == {"test_a": 100}
    assert failed_tests(project.run("--torchmem", kib=200)) == {"test_a"}


def test_a_gate_that_can_no_longer_be_kept_fails_until_it_is_given_up(project):
    project.write(PLAIN + measured("test_marked"))
    project.record("--torchmem-all")
    project.write(PROFILED + measured("test_marked"))
    for flags in ([], ["--torchmem-update", "--torchmem-prune"]):
        result = project.run("--torchmem-all", *flags)
        assert failed_tests(result) == {"test_plain"}
        assert "can no longer be measured: it runs a profiler of its own." in prose_of(result)
        assert set(project.tests()) == {"test_plain", "test_marked"}
    project.follow_advice(result)
    assert set(project.tests()) == {"test_marked"}


def test_only_a_run_with_the_flag_calls_its_entries_stale(project):
    project.write(PLAIN + "def test_gone(): allocate()\ndef test_idle(): allocate()")
    gone = project.write(PLAIN, "test_gone.py")
    project.record("--torchmem-all")
    before = project.files()
    project.write(PLAIN + "def test_idle(): pass")
    gone.unlink()
    project.record("--torchmem-prune-uncollected", "--torchmem-strict")
    assert project.files() == before
    project.record("--torchmem-prune-uncollected", "--torchmem-all")
    assert (list(project.files()), project.peaks()) == (["test_net.json"], {"test_plain": 100})


def test_an_entry_follows_its_test_from_unmarked_to_marked(project):
    project.write(PLAIN)
    project.record("--torchmem-all")
    project.write(measured("test_plain"))
    assert failed_tests(project.run("--torchmem", kib=200)) == {"test_plain"}
    project.record()
    assert "automatic" not in project.tests()["test_plain"]["step"]["cpu"]


def test_doctests_are_measured_and_outlast_a_run_without_them(project):
    project.file("test_net.py", '""">>> _ = __import__("torch").ones(256)"""')
    project.record("--torchmem-all", "--doctest-modules")
    project.run("--torchmem-all", "--torchmem-prune-uncollected")
    assert project.peaks() == {"test_net": 256 * 4 / 1024}


def test_only_a_test_that_is_expected_to_fail_here_needs_no_entry(project):
    project.write(PLAIN)
    project.record("--torchmem-all")
    marks = ["", "(True, reason='')", "(False, reason='')", "(condition=False, reason='')"]
    tests = [f"@pytest.mark.xfail{m}\ndef test_{n}(): allocate()\n" for n, m in enumerate(marks)]
    project.write("".join(tests))
    result = project.run("--torchmem-all")
    result.assert_outcomes(xpassed=2, failed=2)
    assert failed_tests(result) == {"test_2", "test_3"}
