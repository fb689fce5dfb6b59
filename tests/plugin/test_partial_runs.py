"""What no update and no pruning may lose."""

import pytest

from tests.plugin.project import measured, prose_of

BOTH = ("--torchmem-update", "--torchmem-prune-uncollected")
SUITE = """
    pytestmark = pytest.mark.torchmem

    def test_first():
        assert len(allocate()) == 100 * 1024

    @pytest.mark.slow
    @pytest.mark.parametrize("n", [1, 2])
    def test_slow(n): allocate(1)

    class TestLast:
        def test_a(self): allocate(1)
        def test_b(self): allocate(1)
"""


def test_no_way_of_selecting_tests_loses_an_entry(project):
    project.file("pytest.ini", "[pytest]\nmarkers = slow")
    project.write(SUITE)
    project.write(measured("test_other"), "sub/test_other.py")
    project.record()
    before = project.files()
    for selection in (
        ["-k", "first"],
        ["-k", "nothing"],
        ["-m", "not slow"],
        ["--deselect", "test_net.py::TestLast"],
        ["--ignore", "sub"],
        ["sub"],
        ["test_net.py::test_slow[1]", "test_net.py::TestLast::test_a"],
    ):
        assert "deleted 0 stale" in prose_of(project.run(*BOTH, *selection))
        assert project.files() == before, selection
    for selection in (["-x", "test_net.py", "sub"], ["--lf"], ["--stepwise", "test_net.py"]):
        result = project.run(*BOTH, *selection, kib=200)
        result.assert_outcomes(failed=1)
        assert "kept" not in prose_of(result)
        assert project.files() == before, selection


@pytest.mark.parametrize(
    "source",
    [
        "pytest.importorskip('not_installed')",
        "pytest.skip(allow_module_level=True)",
        "import not_installed",
        "def broken(:",
        "@pytest.mark.skip\ndef test_a(): pass",
        "def test_a(): pytest.skip()",
        "def test_a(): assert False",
        "def test_a(): pytest.xfail()",
        "def test_a(no_such_fixture): pass",
        "def test_a(): raise KeyboardInterrupt",
        "def test_a(): pytest.exit('enough')",
        "def test_a(subtests):\n    with subtests.test(): pytest.skip()",
        "def test_a(subtests):\n    with subtests.test(): assert False",
        "@pytest.mark.torchmem(baseline=False)\ndef test_a(): allocate()",
    ],
)
def test_a_test_that_did_not_run_to_its_end_keeps_its_entry(project, source):
    if "subtests" in source and pytest.version_tuple < (9,):
        pytest.skip("subtests came with pytest 9")
    project.write(measured("test_a"))
    project.record()
    project.write(source)
    project.run(*BOTH, kib=200, no_reraise_ctrlc=True)
    assert project.peaks() == {"test_a": 100}


def test_ctrl_c_saves_the_tests_that_had_finished(project):
    stop = "@pytest.mark.torchmem\ndef test_stop():\n    allocate()\n    raise KeyboardInterrupt\n"
    project.write(measured("test_a") + stop + measured("test_b"))
    assert project.run(*BOTH, no_reraise_ctrlc=True).ret == pytest.ExitCode.INTERRUPTED
    assert project.peaks() == {"test_a": 100}


BASES = """
    import os

    class Slow:
        def test_a(self): pass

    Base = Slow if os.environ["KIB"] == "200" else object
"""
ID_HOOK = """
    import os

    def pytest_make_parametrize_id(argname):
        return os.environ["KIB"] if argname == "size" else None
"""
ON_BIG_MACHINES = {
    "function": "if BIG:\n    def test_a(): allocate()",
    "class": "if BIG:\n    class TestA:\n        def test_a(self): allocate()",
    "inherited": """
        class Base:
            if BIG:
                def test_a(self): allocate()
        class TestA(Base): pass
    """,
    "base-from-elsewhere": "from bases import Base\nclass TestA(Base): pass",
    "id-from-a-hook": "@pytest.mark.parametrize('size', [1])\ndef test_a(size): allocate()",
    "switched-off": "class TestA:\n    __test__ = BIG\n    def test_a(self): allocate()",
    "generated": "for n in range(1 + BIG): globals()[f'test_{n}'] = lambda: None",
    "attached": "class TestA: pass\nif BIG: TestA.test_a = lambda self: None",
    "computed-list": "@each('n', range(1 + BIG))\ndef test_a(n): allocate()",
    "computed-value": "@pytest.mark.parametrize('n', [int(BIG)])\ndef test_a(n): allocate()",
    "empty-list": "@pytest.mark.parametrize('n', [1] * BIG)\ndef test_a(n): allocate()",
    "extended-list": """
        SIZES = [1]
        if BIG: SIZES.append(2)
        @pytest.mark.parametrize('n', SIZES)
        def test_a(n): allocate()
    """,
    "fixture": """
        @pytest.fixture(params=range(1 + BIG))
        def n(): pass
        @pytest.mark.parametrize('m', [1])
        def test_a(n, m): allocate()
    """,
    "hook": """
        def pytest_generate_tests(metafunc):
            if BIG: metafunc.parametrize('n', [1])
        @pytest.fixture
        def n(): pass
        def test_a(n): allocate()
    """,
}


@pytest.mark.parametrize("kind", ON_BIG_MACHINES)
def test_a_test_that_only_another_machine_has_is_kept_and_listed(project, kind):
    project.file("bases.py", BASES)
    project.file("conftest.py", ID_HOOK)
    project.write(
        ON_BIG_MACHINES[kind],
        preamble="pytestmark, each = pytest.mark.torchmem, pytest.mark.parametrize\n"
        "BIG = os.environ['KIB'] == '200'\n",
    )
    project.record(kib=200)
    recorded = set(project.tests())
    text = prose_of(project.run("--torchmem-update", "--torchmem-prune", "--torchmem-strict"))
    assert "kept 1 not seen in this run" in text
    assert "ERROR" not in text
    assert recorded <= set(project.tests())


def test_a_cpu_run_keeps_the_cuda_entries(project):
    def add_cuda(tests):
        entry = tests["test_a"]["step"]["cpu"]
        tests["test_a"]["step"]["cuda"] = entry
        tests["test_a"]["on_gpu"] = {"cuda": entry}
        tests["test_made_for_gpus"] = {"step": {"cuda": entry}}

    project.write(measured("test_a"))
    project.record()
    project.edit(add_cuda)
    before = project.files()
    project.record(*BOTH, "--torchmem-strict")
    assert project.files() == before


def test_a_plugin_that_renames_tests_loses_nothing(project):
    project.file(
        "conftest.py",
        "def pytest_collection_modifyitems(items):\n    for item in items: item.name += '_nice'",
    )
    project.write(measured("test_a", "test_b"))
    project.record()
    project.run(*BOTH, "test_net.py::test_a").assert_outcomes(passed=1)
    assert project.peaks() == {"test_a": 100, "test_b": 100}


def test_another_root_or_baseline_directory_is_not_taken_for_deleted_files(project):
    project.write(measured("test_a"), "tests/test_net.py")
    project.record()
    project.record("--torchmem-baseline-dir=baselines/nightly")
    before = project.files()
    project.run("--torchmem-prune")
    project.run("--torchmem-prune", "--rootdir=tests", "--torchmem-baseline-dir=baselines")
    assert project.files() == before
