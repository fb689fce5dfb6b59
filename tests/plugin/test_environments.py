"""What a run says when something else than the user's code may have moved a figure."""

import pytest

from tests.plugin.project import measured, prose_of

OURS = "An older release of pytest-torchmem recorded the baseline"


def environment_in(tests):
    return tests["test_a"]["step"]["cpu"]["environment"]


@pytest.fixture
def older(project):
    """As the first release recorded it."""
    project.write(measured("test_a"))
    project.record()
    project.edit(lambda tests: environment_in(tests).pop("torchmem revision"))
    return project


def test_an_older_release_goes_unmentioned_while_nothing_moves(older):
    before = older.files()
    for flag in ("--torchmem-strict", "--torchmem-update"):
        result = older.run(flag, "--torchmem-notes=error:all")
        assert result.ret == 0
        assert OURS not in prose_of(result)
    assert older.files() == before


def test_a_move_from_an_older_release_names_the_corrections_that_fit(older):
    assert OURS in prose_of(older.run("--torchmem", kib=50))
    result = older.run("--torchmem-report=out/r.md", "--tb=no", kib=200)
    assert "a convolution is one kernel" in prose_of(result)
    for other in ("measure_steps", "simulate", "register_flop_formula"):
        assert other not in prose_of(result)
    assert OURS in older.files("out")["r.md"].decode()
    older.record(kib=200)
    assert OURS not in prose_of(older.run("--torchmem", kib=400))


def test_a_move_from_a_newer_release_says_so(older):
    older.edit(lambda tests: environment_in(tests).update({"torchmem revision": "99"}))
    assert "recorded with torchmem revision 99" in prose_of(older.run("--torchmem", kib=200))


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        ("2", "16", "recorded with threads 2; this is 16."),
        ("2", "", "recorded with threads 2; this is a run whose kernels do not depend on it."),
        ("", "16", "recorded with threads unknown; this is 16."),
    ],
)
def test_a_failure_says_when_what_the_kernels_depend_on_differs(
    project, monkeypatch, before, now, message
):
    project.write("""
        def test_a(torchmem):
            with torchmem.measure() as step:
                allocate()
            threads = os.environ["THREADS"]
            vars(step)["_depends_on"] = {"threads": threads} if threads else {}
    """)
    monkeypatch.setenv("THREADS", before)
    project.record()
    assert environment_in(project.tests()).get("threads", "") == before
    assert "recorded with" not in prose_of(project.run("--torchmem", kib=200))
    monkeypatch.setenv("THREADS", now)
    assert project.run("--torchmem", "--torchmem-notes=error:all").ret == 0
    assert message in prose_of(project.run("--torchmem", "--tb=no", kib=200))
