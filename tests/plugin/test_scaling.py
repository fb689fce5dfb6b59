"""Degrees against baselines, and budgets at a size that the test never runs."""

import json

import pytest

from tests.plugin.project import prose_of, summary_of

# With KIB=2, a tensor of n by n adds 256 bytes to 1.6 MB at the largest size.
STEP = """
def step(n):
    wide = torch.empty(n, 100_000, dtype=torch.uint8)
    if os.environ["KIB"] == "2":
        torch.empty(n, n, dtype=torch.uint8)

"""
TEST = """
def test_a(torchmem):
    torchmem.measure_scaling(step, sizes=[4, 8, 12, 16])
"""
UNSCALED = """
def test_a(torchmem):
    with torchmem.measure():
        step(16)
"""


def has_row(result, row):
    return any(line.endswith(row) for line in summary_of(result))


def test_a_higher_degree_fails_whatever_the_tolerance_until_it_is_accepted(project):
    project.write(TEST, preamble=STEP)
    project.record("--torchmem-repeat=2", kib=1)
    assert project.peaks() == {"test_a": 16 * 100_000 / 1024}
    project.run("--torchmem-strict", kib=1).assert_outcomes(passed=1)

    flags = "--torchmem-tolerance=90%", "--torchmem-report=r.json", "--torchmem-report=r.md"
    result = project.run(*flags, "--torchmem-report=r.html", kib=2)
    result.assert_outcomes(failed=1)
    assert has_row(result, "peak degree n^1 n^2 +1")
    (found,) = json.loads((project.path / "r.json").read_bytes())["measurements"]
    findings = [(f["figure"], f["expected"], f["now"], f["of_degree"]) for f in found["findings"]]
    assert findings == [("peak", 1, 2, True)]
    assert "peak degree" in (project.path / "r.md").read_text(encoding="utf-8")

    project.follow_advice(result, kib=2)
    project.run("--torchmem-strict", kib=2).assert_outcomes(passed=1)
    result = project.run("--torchmem", kib=1)
    result.assert_outcomes(passed=1)
    assert has_row(result, "peak degree n^2 n^1 -1")


def test_degrees_that_only_one_side_has(project):
    project.write(UNSCALED, preamble=STEP)
    project.record()
    project.write(TEST, preamble=STEP)
    result = project.run("--torchmem")
    result.assert_outcomes(passed=1)
    assert has_row(result, "peak degree - n^1 new")
    project.record()
    project.write(UNSCALED, preamble=STEP)
    result = project.run("--torchmem")
    result.assert_outcomes(failed=1)
    assert has_row(result, "peak degree n^1 - lost")


def test_budgets_at_several_sizes_all_hold_to_the_byte(project):
    markers = f"""
@pytest.mark.memory_budget(peak={16 * 100_000 + 16**2})
@pytest.mark.memory_budget({1000 * 100_000 + 1000**2}, at=1000)
@pytest.mark.memory_budget(peak={8192 * 100_000}, at=8192)"""
    project.write(markers + TEST, preamble=STEP)
    project.run(kib=1).assert_outcomes(passed=1)
    result = project.run("--torchmem", kib=2)
    result.assert_outcomes(failed=1)
    over = [line for line in summary_of(result) if line.endswith(" over")]
    assert over == ["test_a peak at n=8,192 max 781.2 MiB 845.2 MiB over"]


def test_a_budget_says_that_it_was_held_against_an_estimate(project):
    project.write("""
        @pytest.mark.memory_budget(peak=os.environ["KIB"] + " KiB", at=1024)
        def test_a(torchmem):
            torchmem.measure_scaling(lambda n: [allocate(1) for _ in range(n)], sizes=[1, 2, 3])
    """)
    result = project.run(kib=1024)
    result.assert_outcomes(passed=1)
    assert "[estimated-growth]" in prose_of(result)
    assert has_row(
        project.run("--torchmem", kib=512), "peak at n=1,024 max 512.0 KiB ~1.0 MiB over"
    )


def test_a_budget_at_a_size_fails_without_measure_scaling(project):
    project.write('@pytest.mark.memory_budget("1 GiB", at=8192)' + UNSCALED, preamble=STEP)
    result = project.run()
    result.assert_outcomes(failed=1)
    assert "no measure_scaling" in prose_of(result)


def test_bad_markers(project):
    mistakes = {
        "memory_budget('1 GiB', at=0)": "at must be a whole number, 1 or more, not 0.",
        "memory_budget('1 GiB', at='8k')": "not '8k'.",
        "memory_budget('1 GiB', at=[8, 16])": "not [8, 16].",
        "memory_budget(at=8)": "it sets no limit",
        "memory_budget(reserved='1 GiB', at=8)": "cannot predict reserved",
        "torchmem(at=8)": "Did you mean memory_budget(at=8)?",
    }
    tests = (f"@pytest.mark.{m}\ndef test_{i}(): pass\n" for i, m in enumerate(mistakes))
    project.write("".join(tests))
    result = project.run()
    result.assert_outcomes(errors=len(mistakes))
    assert [text for text in mistakes.values() if text not in prose_of(result)] == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_process_sends_its_curves(project):
    project.write(
        """
        import multiprocessing
        from pytest_torchmem import measure_scaling

        @pytest.mark.memory_budget(peak=8192 * 100_000, at=8192)
        def test_a(torchmem):
            context = multiprocessing.get_context("fork")
            child = context.Process(target=lambda: measure_scaling(step, sizes=[4, 8, 12, 16]))
            child.start()
            child.join()
        """,
        preamble=STEP,
    )
    assert has_row(project.run("--torchmem", kib=2), "max 781.2 MiB 845.2 MiB over")
