import pytest

from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.reports.wording import change_text
from tests.support.sizes import KiB, MiB


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (3, 5, "+66.7%"),
        (4, 0, "-100.0%"),
        (1, 21, "+2000%"),
        (0, 2 * KiB, "+2.0 KiB"),
        (4, MiB + 4, "+1.0 MiB"),
        (MiB, MiB + 1, "+1 B"),
        (7, 7, "0%"),
    ],
)
def test_a_change_is_a_percentage_where_that_says_something(before, after, text):
    assert change_text(Finding(Status.REGRESSED, "peak", before, after)) == text
