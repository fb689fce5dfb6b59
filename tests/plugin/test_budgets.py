import pytest

from tests.plugin.project import failed_tests, prose_of, summary_of


def test_a_budget_is_exact_and_needs_no_flag(project):
    project.write("""
        @pytest.mark.memory_budget("100 KiB")
        def test_at_the_limit():
            allocate(100)

        @pytest.mark.memory_budget(peak=100 * 1024 - 1)
        def test_a_byte_over():
            allocate(100)
    """)
    for flags in ([], ["--torchmem-tolerance=50%", "--torchmem"], ["--torchmem-update"]):
        result = project.run(*flags)
        result.assert_outcomes(passed=1, failed=1)
        result.stdout.fnmatch_lines(
            ["peak over budget: 102,400 B > 102,399 B (+1 B)", "*raise the limit in*"]
        )
    assert project.peaks() == {"test_at_the_limit": 100}


def test_a_budget_holds_for_each_measurement(project):
    project.write("""
        @pytest.mark.memory_budget(peak="150 KiB", flops=2 * 8 * 16 * 4 - 1)
        def test_two(torchmem):
            with torchmem.measure():
                allocate(100)
            with torchmem.measure(name="large"):
                allocate(200)
            with torchmem.measure():
                torch.ones(8, 16) @ torch.ones(16, 4)
    """)
    result = project.run()
    result.stdout.fnmatch_lines(
        [
            "peak over budget in 'large': 200.0 KiB > 150.0 KiB (+33.3%)",
            "flops over budget in 'step-2': 1,024 FLOP > 1,023 FLOP*",
        ]
    )
    assert "over budget:" not in result.stdout.str()


def test_markers_merge_and_the_closest_wins(project):
    project.write("""
        budget = pytest.mark.memory_budget
        pytestmark = budget(peak="50 KiB", flops=0)

        def test_module():
            allocate(100)

        @budget("150 KiB")
        class TestClass:
            def test_class(self):
                allocate(100)

            @budget("99 KiB")
            def test_own(self):
                allocate(100)

            def test_other_figure(self):
                torch.ones(2, 2) @ torch.ones(2, 2)

        @budget("150 KiB")
        class Base:
            def test_inherited(self):
                allocate(100)

        @budget("99 KiB")
        class TestStricter(Base):
            pass

        @budget("150 KiB")
        @pytest.mark.parametrize("n", [1, pytest.param(2, marks=budget("99 KiB"))])
        def test_parameter(n):
            allocate(100)
    """)
    result = project.run()
    result.assert_outcomes(passed=2, failed=5)
    assert failed_tests(result) == {
        "test_module",
        "TestClass::test_own",
        "TestClass::test_other_figure",
        "TestStricter::test_inherited",
        "test_parameter[2]",
    }


def test_a_whole_test_is_its_call_phase_alone(project):
    project.write("""
        @pytest.fixture
        def wasteful():
            allocate(900)
            yield
            allocate(900)

        @pytest.mark.torchmem
        def test_whole(wasteful):
            allocate(100)

        def test_unmarked():
            allocate(100)
    """)
    project.record()
    assert project.peaks() == {"test_whole": 100}


def test_a_budget_that_checks_nothing_fails_unless_it_is_inherited(project):
    project.write("""
        @pytest.mark.memory_budget("1 MiB")
        def test_idle(torchmem):
            allocate()

        @pytest.mark.memory_budget(leak=0)
        def test_no_steps():
            allocate()

        @pytest.mark.memory_budget(leak=0)
        class TestInherited:
            def test_no_steps(self):
                allocate()
    """)
    result = project.run()
    assert failed_tests(result) == {"test_idle", "test_no_steps"}
    assert "requests the torchmem fixture, but measured nothing" in prose_of(result)
    assert "no measurement of this test has it. Only measure_steps gives it." in prose_of(result)


def test_a_failure_or_skip_of_the_test_itself_comes_first(project):
    project.write("""
        pytestmark = pytest.mark.memory_budget("1 KiB")

        def test_fails():
            allocate()
            raise KeyError("its own")

        def test_skips():
            allocate()
            pytest.skip()
    """)
    result = project.run()
    result.assert_outcomes(failed=1, skipped=1)
    assert "KeyError: 'its own'" in prose_of(result)
    assert "over budget" not in prose_of(result)


def test_a_note_about_a_budgeted_figure_is_printed_with_no_flag(project):
    project.write("""
        import itertools

        @pytest.mark.memory_budget("1 MiB")
        def test_unsteady(torchmem):
            sizes = itertools.count(100, 100)
            torchmem.measure_steps(lambda: allocate(next(sizes)))

        @pytest.mark.memory_budget("1 MiB")
        def test_steady():
            allocate()
    """)
    result = project.run()
    result.assert_outcomes(passed=2)
    assert summary_of(result)[0].startswith("note on test_unsteady: ")
    assert summary_of(project.run("-k", "test_steady")) == []


def test_process_memory_has_budgets_but_no_baseline(project):
    project.write("""
        @pytest.mark.memory_budget(rss="32 MiB")
        def test_grows(torchmem):
            with torchmem.measure():
                kept = b"x" * (int(os.environ["KIB"]) * 1024)
    """)
    project.record()
    assert "rss" not in project.tests()["test_grows"]["step"]["cpu"]["figures"]
    project.run(kib=128 * 1024).stdout.fnmatch_lines(["rss over budget: * > 32.0 MiB*"])


def test_memory_that_an_earlier_test_freed_does_not_hide_growth(project):
    project.write("""
        kept = []

        def test_leaves_holes():
            kept.extend([b"x" * 2**16 for _ in range(2048)][::16])

        @pytest.mark.memory_budget(rss="32 MiB")
        def test_fills_them():
            kept.extend(b"x" * 2**16 for _ in range(1024))
    """)
    project.run().stdout.fnmatch_lines(["rss over budget: 6?.? MiB > 32.0 MiB*"])


@pytest.mark.parametrize(
    "conftest",
    [
        "def pytest_collection_modifyitems(items): items[-1].add_marker(LIMIT)",
        "@pytest.fixture(autouse=True)\ndef limit(request): request.applymarker(LIMIT)",
    ],
)
def test_a_budget_that_is_added_after_collection_holds(project, conftest):
    project.file("conftest.py", f"import pytest\nLIMIT = pytest.mark.memory_budget(1)\n{conftest}")
    project.write("def test_no_tensor(): pass\ndef test_big(): allocate()")
    result = project.run()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["peak over budget: 100.0 KiB > 1 B*"])
    result.stdout.no_fnmatch_line("*traceback*")


@pytest.mark.parametrize(
    ("fixtures", "flags"),
    [("", []), ("", ["--torchmem-all", "--torchmem-update"]), (", torchmem", [])],
)
def test_a_budget_that_the_running_test_adds_is_not_passed_over(project, fixtures, flags):
    project.write(f"""
        def test_a(request{fixtures}):
            request.applymarker(pytest.mark.memory_budget(1))
            allocate()
    """)
    result = project.run(*flags)
    result.assert_outcomes(failed=1)
    assert "added while the test ran" in prose_of(result)
    result.stdout.no_fnmatch_line("*traceback*")
    assert project.files() == {}


def test_each_call_of_measure_needs_exactly_one_block(project):
    project.write("""
        def test_no_with(torchmem):
            with torchmem.measure():
                allocate()
            torchmem.measure()
            allocate()

        def test_twice(torchmem):
            step = torchmem.measure()(allocate)
            step()
            step()
    """)
    result = project.run()
    result.assert_outcomes(failed=2)
    assert "nothing was measured for 'step-2'" in prose_of(result)
    assert "'step' has been measured. Call measure for each block." in prose_of(result)
