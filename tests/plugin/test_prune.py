"""What --torchmem-prune and --torchmem-prune-uncollected delete."""

import pytest

from tests.plugin.project import measured, prose_of, summary_of

UNCOLLECTED = "--torchmem-prune-uncollected"

CLASSES = """
    import unittest
    pytestmark = pytest.mark.torchmem

    class TestA:
        def {}(self): allocate()

    class {}:
        class TestInner:
            def test_y(self): allocate()

    class Case(unittest.TestCase):
        def {}(self): allocate()
"""


def test_a_test_gone_from_its_file(project):
    project.write(measured("test_a", "test_a_old"))
    project.record()
    project.edit(lambda tests: (s := tests["test_a_old"]["step"]).update(cuda=s["cpu"]))
    project.write(measured("test_a"))
    listed = ["test_net.json: test_a_old on cpu", "test_net.json: test_a_old on cuda"]
    result = project.run("--torchmem-prune")
    assert f"If it is gone, {UNCOLLECTED} deletes it" in prose_of(result)
    assert summary_of(result)[-2:] == listed
    assert summary_of(project.run(UNCOLLECTED))[-3:] == [
        "deleted 2 stale baselines",
        *listed,
    ]
    assert project.peaks() == {"test_a": 100}


def test_methods_and_whole_classes(project):
    project.write(CLASSES.format("test_y", "TestB", "test_y"))
    project.record()
    project.write(CLASSES.format("test_z", "TestC", "test_z"))
    project.record(UNCOLLECTED)
    assert set(project.tests()) == {"TestA::test_z", "TestC::TestInner::test_y", "Case::test_z"}


def test_a_file_that_is_gone_or_has_no_tests_left(project):
    for name in ("test_net.py", "test_emptied.py"):
        project.write(measured("test_a"), name)
    gone = project.write(measured("test_a"), "old/test_gone.py")
    project.record()
    gone.unlink()
    project.write("", "test_emptied.py")
    project.file("baselines/scores.json", '{"accuracy": 0.9}')
    assert project.run("--torchmem-prune").ret == 0
    assert set(project.files()) == {"test_net.json", "test_emptied.json", "scores.json"}
    assert project.run(UNCOLLECTED).ret == 0
    assert set(project.files()) == {"test_net.json", "scores.json"}


def test_a_measurement_gone_from_a_passing_test(project):
    block = "    with torchmem.measure(name={!r}): allocate()\n"
    test = "def test_a(torchmem):\n" + block.format("first")
    project.write(test + block.format("second") + measured("test_b"))
    project.record()
    project.write(test + "def test_b(): allocate()")
    project.run("--torchmem-prune").assert_outcomes(passed=2)
    assert {name: list(test) for name, test in project.tests().items()} == {"test_a": ["first"]}


def test_a_parameter_that_is_gone(project):
    source = "@pytest.mark.torchmem\n@pytest.mark.parametrize('n', {})\ndef test_a(n): allocate()"
    project.write(source.format(["x::y", "z"]))
    project.record()
    project.write(source.format(["z"]))
    project.run(UNCOLLECTED)
    assert list(project.tests()) == ["test_a[z]"]


def test_other_runs_list_what_is_stale(project):
    project.write(measured("test_a"))
    gone = project.write(measured("test_b"), "test_gone.py")
    project.record()
    gone.unlink()
    for flag in ("--torchmem", "--torchmem-update"):
        result = project.run(flag)
        assert result.ret == 0
        assert summary_of(result)[-2:] == [
            "1 stale baseline, which --torchmem-prune deletes",
            "test_gone.json: test_b on cpu",
        ]


def test_a_selection_does_not_hide_what_is_gone(project):
    project.write(measured("test_a", "test_b", "test_gone"))
    project.record()
    project.write(measured("test_a", "test_b"))
    project.run(UNCOLLECTED, "test_net.py::test_a")
    assert set(project.tests()) == {"test_a", "test_b"}


@pytest.mark.parametrize(
    "ending", ["--collect-only", "--setup-plan", "test_net.py::typo", "-kstop"]
)
def test_a_dry_mistyped_or_interrupted_run_deletes_nothing(project, ending):
    project.write(measured("test_gone"))
    project.record()
    project.write("def test_stop(): raise KeyboardInterrupt")
    project.run(UNCOLLECTED, ending, no_reraise_ctrlc=True)
    assert set(project.tests()) == {"test_gone"}


def test_a_test_with_the_name_of_its_module(project):
    project.write(measured("test_net", "test_a"))
    project.record()
    project.write(measured("test_a"))
    project.run(UNCOLLECTED)
    assert list(project.tests()) == ["test_a"]
