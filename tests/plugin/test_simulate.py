"""Predictions meet budgets and baselines."""

from tests.plugin.project import failed_tests, prose_of, summary_of

PREDICTING = """
    @pytest.mark.memory_budget(reserved="1 GiB")
    def test_step(torchmem):
        with torchmem.simulate("t4"), torchmem.measure():
            allocate()
"""


def test_they_are_gated_with_reserved_and_labelled(project):
    project.write(PREDICTING)
    project.record(kib=100 * 1024)
    figures = project.tests()["test_step"]["step"]["simulated:t4"]["figures"]
    assert figures["peak"] == figures["reserved"] == 100 * 2**20
    result = project.run("--torchmem", kib=200 * 1024)
    assert "reserved regressed, as predicted for t4: 100.0 MiB -> 200.0 MiB" in prose_of(result)
    assert summary_of(result)[1].startswith("test_step (predicted) ")
    assert "reserved over budget, as predicted for t4" in prose_of(project.run(kib=2 * 2**20))
    assert "predicted out of memory on t4" in prose_of(project.run(kib=20 * 2**20))


def test_a_fixture_may_simulate_for_a_test_that_is_measured_whole(project):
    project.write("""
        from pytest_torchmem import simulate

        @pytest.fixture
        def gpu():
            with simulate("t4"):
                yield

        @pytest.mark.memory_budget("1 MiB")
        def test_whole(gpu): allocate()

        @pytest.mark.memory_budget("1 MiB")
        def test_that_would_pass_unseen():
            with simulate("t4"): allocate()

        def test_unmarked(gpu): allocate()

        def test_unmarked_block():
            with simulate("t4"): allocate()
    """)
    result = project.run("--torchmem-all")
    assert failed_tests(result) == {"test_that_would_pass_unseen"}
    assert "2 not measured: it simulates a GPU." in summary_of(result)
    assert "test_whole" in failed_tests(project.run(kib=2048))
