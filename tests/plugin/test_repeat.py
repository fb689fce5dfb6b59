"""How --torchmem-repeat runs a test, and how it reports one that goes wrong."""

import pytest

from tests.plugin.project import measured, prose_of

THRICE = "--torchmem-repeat=3"
LOG = """
def log(word):
    with open("log", "a") as stream:
        stream.write(word + " ")
    return open("log").read().split().count(word)
"""


def logged(project):
    return (project.path / "log").read_text(encoding="utf-8").split()


def test_each_run_has_new_fixtures_and_instances_and_the_test_is_reported_once(project):
    source = """
        import unittest

        @pytest.fixture(scope="module", autouse=True)
        def shared():
            log("open")
            yield
            log("close")

        @pytest.fixture
        def fresh(tmp_path):
            assert not list(tmp_path.iterdir())
            yield (tmp_path / "file").touch()
            log("down")

        class TestPlain:
            def test_a(self, fresh, torchmem, record_property):
                assert not vars(self)
                self.used = log("a")
                record_property("run", self.used)
                with torchmem.measure():
                    allocate()

        def test_no_tensors():
            log("b")

        class Case(unittest.TestCase):
            def setUp(self):
                assert not hasattr(self, "used")

            def test_c(self):
                self.used = log("c")
                allocate()
    """
    project.write(source, preamble=LOG)
    result = project.record(THRICE, "--torchmem-all", "--junitxml=out/j.xml")
    result.assert_outcomes(passed=3)
    assert logged(project) == ["open", *["a", "down"] * 3, "b", *"ccc", "close"]
    assert project.files("out")["j.xml"].count(b"<property ") == 1
    assert "between runs" not in prose_of(result)
    project.record("--torchmem-all", "--torchmem-baseline-dir=once")
    assert project.files() == project.files("once")


@pytest.mark.parametrize("bad", [1, 2, 3])
def test_whichever_run_goes_wrong_is_the_outcome_and_nothing_is_saved(project, bad):
    source = f"""
        import unittest
        pytestmark = pytest.mark.torchmem

        @pytest.fixture
        def in_setup(): assert log("setup") != {bad}

        @pytest.fixture
        def in_teardown():
            yield
            assert log("teardown") != {bad}

        def test_call(): assert log("call") != {bad}
        def test_setup(in_setup): pass
        def test_teardown(in_teardown): pass
        def test_skip(): log("skip") == {bad} and pytest.skip()

        @pytest.mark.memory_budget("1 KiB")
        def test_budget(): allocate(1 + (log("budget") == {bad}))

        class Case(unittest.TestCase):
            def test_case(self): self.assertNotEqual(log("case"), {bad})
    """
    project.write(source, preamble=LOG)
    result = project.run("--torchmem-update", THRICE)
    result.assert_outcomes(failed=3, errors=2, passed=1, skipped=1)
    assert logged(project).count("call") == bad
    assert (f"This was run {bad} of 3" in prose_of(result)) == (bad > 1)
    assert project.files() == {}


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_a_failed_subtest_ends_the_runs(project):
    source = """
        @pytest.mark.torchmem
        def test_a(subtests):
            with subtests.test():
                assert log("a") != 1
    """
    project.write(source, preamble=LOG)
    assert project.run("--torchmem-update", THRICE).ret == pytest.ExitCode.TESTS_FAILED
    assert (logged(project), project.files()) == (["a"], {})


@pytest.mark.parametrize("bad", [1, 3])
def test_with_reruns_a_failed_run_is_left_out(project, bad):
    source = f"""
        @pytest.mark.torchmem
        def test_a():
            fails = log("a") == {bad}
            allocate(900 if fails else 100)
            assert not fails
    """
    project.write(source, preamble=LOG)
    result = project.record("-p", "rerunfailures", "--reruns=1", THRICE)
    assert "between runs" not in prose_of(result)
    assert project.peaks() == {"test_a": 100}


def test_async_tests_and_doctests(project):
    source = """
        '''
        >>> _ = __import__("test_net").log("doc"), __import__("torch").ones(256)
        '''
    """
    project.file("guide.py", source)
    project.write("@pytest.mark.asyncio\nasync def test_a(): log('a'), allocate()", preamble=LOG)
    flags = ["-p", "asyncio", "-o", "asyncio_default_fixture_loop_scope=function"]
    project.record(*flags, THRICE, "--torchmem-all", "--doctest-modules").assert_outcomes(passed=2)
    assert sorted(logged(project)) == ["a"] * 3 + ["doc"] * 3


@pytest.mark.parametrize("value", ["0", "-1", "2.5", "three", "", "1001", "9" * 5000], ids=len)
def test_a_bad_count_stops_the_run(project, value):
    result = project.run(f"--torchmem-repeat={value}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "is not a whole number of runs from 1 to 1000" in prose_of(result)


def test_it_is_refused_under_torchrun(project, monkeypatch):
    project.write(measured("test_a"))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "cannot be used under torchrun" in prose_of(project.run(THRICE))
