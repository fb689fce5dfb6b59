"""Any way of spreading a run gives the outcomes, summary and files of a serial one."""

import shutil

import pytest

from tests.plugin.project import failed_tests, summary_of

# Each worker would take seconds to import torch, and what travels is all that matters here.
CONFTEST = """
    import dataclasses
    import pytest
    from pytest_torchmem import Measurement
    from pytest_torchmem.notes import Note

    @pytest.fixture
    def pretend(torchmem, monkeypatch):
        made = []
        finish = "pytest_torchmem.plugin.runtest.finish_test"
        monkeypatch.setattr(finish, lambda fixture: (made, []))

        def add(kib, name="step", notes=()):
            known = dict(name=name, device="cpu", peak=kib * 1024, layers={}, sources={})
            empty = {field.name: None for field in dataclasses.fields(Measurement)}
            notes = tuple(Note(text, "sample") for text in notes)
            facts = {"threads": "2"}
            made.append(Measurement(**empty | known | dict(notes=notes, _depends_on=facts)))

        return add
"""
SUITE = """
    import os, pytest
    KIB = int(os.environ["KIB"])

    @pytest.mark.xdist_group("together")
    @pytest.mark.parametrize("n", range(4))
    def test_moves(pretend, n):
        pretend(KIB if n % 2 else 300 - KIB, notes=[f"Note {{n}}."])

    @pytest.mark.memory_budget("150 KiB")
    def test_limited(pretend):
        pretend(KIB)

    def test_shrinks(pretend):
        for name in "ab" if KIB == 100 else "a":
            pretend(1, name)

    def {}(pretend):
        pretend(1)
"""


@pytest.fixture
def changed(project):
    project.file("conftest.py", CONFTEST)
    for last in ("test_old", "test_new"):
        for name in ("test_net.py", "test_other.py"):
            project.file(name, SUITE.format(last))
        if last == "test_old":
            project.record("-p", "xdist")
    return project


@pytest.mark.parametrize(
    ("dist", "flags"),
    [
        *(
            (dist, "update prune-uncollected")
            for dist in ("load", "loadscope", "loadfile", "loadgroup")
        ),
        ("worksteal", "update prune-uncollected"),
        ("each", "update prune-uncollected"),
        ("load", "strict"),
    ],
)
def test_the_same_as_a_serial_run(changed, dist, flags):
    def run(*spread):
        shutil.copytree(changed.path / "kept", changed.path / "baselines", dirs_exist_ok=True)
        words = [f"--torchmem-{flag}" for flag in flags.split()]
        result = changed.run("-p", "xdist", "-v", *words, *spread, kib=200)
        failed = {name.partition("@")[0] for name in failed_tests(result)}
        return result.ret, failed, summary_of(result), changed.files()

    shutil.copytree(changed.path / "baselines", changed.path / "kept")
    serial = run()
    assert "test_other.json: test_shrinks b on cpu" in serial[2]
    assert ("test_net.json: test_old on cpu" in serial[2]) == ("prune" in flags)
    assert run("-n2", f"--dist={dist}") == serial


def test_a_crashed_worker_loses_only_its_own_test(project):
    project.file("conftest.py", CONFTEST)
    suite = """
        import os, pytest
        KIB = int(os.environ["KIB"])

        @pytest.fixture
        def crash():
            yield
            if KIB == 200: os._exit(1)

        def test_before(pretend): pretend(KIB)
        def test_crashes(pretend, crash): pretend(KIB)
        def {}(pretend): pretend(KIB)
    """
    project.file("test_net.py", suite.format("test_gone"))
    project.record()
    project.file("test_net.py", suite.format("test_after"))
    result = project.run(
        "-p", "xdist", "-n1", "--torchmem-update", "--torchmem-prune-uncollected", kib=200
    )
    assert failed_tests(result) == {"test_crashes"}
    assert project.peaks() == {"test_before": 200, "test_crashes": 100, "test_after": 200}
    assert project.tests()["test_after"]["step"]["cpu"]["environment"]["threads"] == "2"


def test_real_measurements_reach_a_controller_that_never_loads_torch(project):
    project.write("""
        def test_a(): allocate()
        def test_idle(torchmem): pass
    """)
    project.file(
        "conftest.py",
        """
        import sys

        def pytest_unconfigure(config):
            assert ("torch" in sys.modules) == hasattr(config, "workerinput")
        """,
    )
    flags = ["-p", "xdist", "-n1", "--torchmem-all", "--torchmem-update"]
    result = project.pytester.runpytest_subprocess(*flags)
    assert result.ret == 0
    assert "test_net.py::test_idle" in summary_of(result)
    assert project.peaks() == {"test_a": 100}


def test_a_note_reaches_the_controller_with_no_flag(project):
    project.file("conftest.py", CONFTEST)
    project.file(
        "test_a.py",
        """
        import pytest

        @pytest.mark.memory_budget("1 MiB")
        def test_a(pretend): pretend(1, notes=("A note.",))
        """,
    )
    result = project.pytester.runpytest_subprocess("-p", "xdist", "-n1")
    assert summary_of(result) == ["note on test_a: A note. [sample]"]


def test_repeated_runs_stay_on_one_worker_and_their_variation_arrives(project):
    project.file("conftest.py", CONFTEST)
    source = """
        import pytest
        SIZES = {name: iter([100, 200, 120]) for name in "ab"}

        @pytest.mark.parametrize("name", SIZES)
        def test_a(pretend, name): pretend(next(SIZES[name]))
    """
    project.file("test_net.py", source)
    serial = summary_of(project.record("--torchmem-repeat=3")), project.files()
    assert "2 vary between runs. Likely cause: shapes drawn at random" in serial[0]
    shutil.rmtree(project.path / "baselines")
    spread = project.record("--torchmem-repeat=3", "-p", "xdist", "-n2")
    assert (summary_of(spread), project.files()) == serial
