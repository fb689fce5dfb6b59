"""What a closed row of the HTML report says, and the order of rows."""

import pytest

from pytest_torchmem.checks.comparison import Finding, Status, worst_first
from pytest_torchmem.reports.html_overview import causes_for, finding_cells, groups_of, key_findings
from tests.reports.samples import report, result

KiB, MiB = 2**10, 2**20
OVER, WORSE = Status.OVER_BUDGET, Status.REGRESSED
FLOPS_X8 = [Finding(WORSE, figure, 1000, 8000) for figure in ("flops", "flops_forward")]
FLOPS_ROW = ("flops", "1.0 kFLOP → 8.0 kFLOP", "+700.0%")
PEAK_X2 = Finding(WORSE, "peak", MiB, 2 * MiB)
PEAK_ROW = ("peak", "1.0 MiB → 2.0 MiB", "+100.0%")
SAME_PEAK_ROW = ("peak", "100.0 KiB", "0%")


def record(*findings, test="test_a", kib=100):
    (made,) = report(result(test, kib, kib)).records
    return made._replace(findings=worst_first(findings))


@pytest.mark.parametrize(
    ("findings", "rows"),
    [
        ([*FLOPS_X8, PEAK_X2], [PEAK_ROW, FLOPS_ROW]),
        (FLOPS_X8, [FLOPS_ROW, SAME_PEAK_ROW]),
        (
            [Finding(WORSE, "retained", 0, 4 * KiB), Finding(WORSE, "leak", 0, KiB)],
            [("leak per step", "0 B → 1.0 KiB", "+1.0 KiB")],
        ),
        (
            [Finding(OVER, "peak", MiB + MiB // 2, 2 * MiB), PEAK_X2, *FLOPS_X8],
            [("peak", "2.0 MiB > 1.5 MiB", "512.0 KiB over"), PEAK_ROW],
        ),
        (
            [Finding(OVER, "peak", MiB, MiB + 1), Finding(Status.UNCOMPARED, "peak", None, MiB)],
            [("peak", "1,048,577 B > 1,048,576 B", "1 B over")],
        ),
        (
            [Finding(OVER, "peak", MiB, 3 * MiB, at=8192, is_estimate=True)],
            [("peak at n=8,192", "~3.0 MiB > 1.0 MiB", "~2.0 MiB over"), SAME_PEAK_ROW],
        ),
        (
            [Finding(WORSE, "peak", 1, 2, of_degree=True), *FLOPS_X8, PEAK_X2],
            [("peak grows as", "n → n²", "degree +1"), PEAK_ROW],
        ),
        (
            [Finding(Status.LOST, "flops", 1000, None)],
            [("flops", "was 1.0 kFLOP", "lost"), SAME_PEAK_ROW],
        ),
        (
            [Finding(Status.IMPROVED, "peak", 2 * MiB, MiB), *FLOPS_X8],
            [FLOPS_ROW, ("peak", "2.0 MiB → 1.0 MiB", "-50.0%")],
        ),
    ],
    ids=["batch", "work", "leak", "over", "by a byte", "at", "degree", "lost", "trade"],
)
def test_a_row_has_its_finding_and_its_change_in_memory(findings, rows):
    assert list(map(finding_cells, key_findings(record(*findings)))) == rows


@pytest.mark.parametrize(
    ("finding", "cause"),
    [
        (Finding(OVER, "peak", KiB, 100 * KiB), "largest part of peak: 100.0 KiB in fc (Linear)"),
        (Finding(Status.LOST, "leak", 0, None), "leak is no longer measured. Only measure_steps"),
        (Finding(Status.MISSING, "peak", None, KiB), "the test is new or renamed"),
        (Finding(Status.MISSING, "peak", None, KiB, is_conflict=True), "two merged branches"),
    ],
)
def test_a_failure_that_no_change_explains_says_what_is_known(finding, cause):
    (said,) = causes_for(record(finding))
    assert said.startswith(cause)


def test_a_first_run_is_ranked_by_peak_and_then_by_the_numbers_in_names():
    sizes = {"a[100]": 1, "a[10]": 1, "a[9]": 1, f"a[{'9' * 5000}]": 1, "empty": 0, "z": 3, "b": 2}
    new = Finding(Status.NEW, "peak", None, 0)
    (group,) = groups_of([record(new, test=test, kib=kib) for test, kib in sizes.items()])
    names = [one.test.partition("::")[2][:6] for one in group.records]
    assert names == ["z", "b", "a[9]", "a[10]", "a[100]", "a[9999", "empty"]
    assert group.largest_peak == 3 * KiB


def test_failures_are_ranked_by_the_change_that_their_rows_lead_with():
    slight = record(Finding(WORSE, "peak", 100, 110), *FLOPS_X8, test="a")
    (group,) = groups_of([slight, record(PEAK_X2, test="b")])
    assert ([one.test[-1] for one in group.records], group.largest_peak) == (["b", "a"], 0)
