"""unittest, subtests, async tests and xfail."""

import pytest

from tests.plugin.project import failed_tests, prose_of, summary_of


def test_unittest_is_gated_and_its_own_failures_are_not_saved(project):
    project.write("""
        import unittest

        @pytest.mark.torchmem
        class Whole(unittest.TestCase):
            def test_passes(self):
                allocate()

            def test_fails(self):
                self.assertIsNone(allocate(), "its own")

            def test_skips(self):
                allocate()
                self.skipTest("no")

            @unittest.expectedFailure
            def test_xfails(self):
                self.assertIsNone(allocate())

            def test_subtest_fails(self):
                with self.subTest():
                    self.assertIsNone(allocate())

        class Block(unittest.IsolatedAsyncioTestCase):
            @pytest.fixture(autouse=True)
            def get(self, torchmem):
                self.torchmem = torchmem

            async def test_passes(self):
                with self.torchmem.measure():
                    allocate()
    """)
    project.run("--torchmem-update")
    assert project.peaks() == {"Whole::test_passes": 100, "Block::test_passes": 100}
    result = project.run("--torchmem", "-k", "not subtest", kib=200)
    result.assert_outcomes(failed=3, skipped=1, xfailed=1)
    assert "is not None : its own" in prose_of(result)
    assert summary_of(result)[-1] == "2 regressed"


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests_are_checked_once_with_their_test(project):
    project.write("""
        @pytest.mark.parametrize("ending", ["good", "skip", "bad"])
        def test_a(torchmem, subtests, ending):
            for name in "ab":
                with subtests.test(name):
                    with torchmem.measure(name=name):
                        allocate()
                    if ending == "skip":
                        pytest.skip()
                    assert ending == "good"
    """)
    project.run("--torchmem-update")
    saved = {name: list(test) for name, test in project.tests().items()}
    assert saved == {"test_a[good]": ["a", "b"], "test_a[skip]": ["a", "b"]}
    result = project.run("--torchmem", "-k", "good", kib=200)
    result.assert_outcomes(failed=1)
    assert summary_of(result)[-1] == "2 regressed"


def test_async_tests_whole_and_in_blocks(project):
    project.write("""
        import asyncio
        pytestmark = pytest.mark.asyncio

        @pytest.mark.torchmem
        async def test_whole():
            await asyncio.sleep(0)
            allocate()

        async def test_block(torchmem):
            with torchmem.measure():
                await asyncio.sleep(0)
                allocate()
    """)
    plugin = ["-p", "asyncio", "-o", "asyncio_default_fixture_loop_scope=function"]
    project.record(*plugin)
    assert project.peaks() == {"test_whole": 100, "test_block": 100}
    assert failed_tests(project.run("--torchmem", *plugin, kib=200)) == {"test_whole", "test_block"}


def test_xfail_can_expect_a_broken_budget_which_the_summary_still_shows(project):
    project.write("""
        @pytest.mark.xfail(strict=True)
        @pytest.mark.memory_budget("150 KiB")
        def test_known():
            allocate()
    """)
    result = project.run("--torchmem-update", kib=200)
    result.assert_outcomes(xfailed=1)
    assert "test_known peak max 150.0 KiB 200.0 KiB over" in summary_of(result)
    project.run("--torchmem-update").assert_outcomes(failed=1)
    assert project.files() == {}
