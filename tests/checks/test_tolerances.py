import re

import pytest

from pytest_torchmem.checks.tolerances import parse_tolerances, tolerance_for
from pytest_torchmem.errors import SettingError
from tests.support.sizes import KiB, MiB


@pytest.mark.parametrize(
    ("settings", "figure", "baseline", "most"),
    [
        ([], "peak", 100 * MiB, MiB),
        ([], "peak", 0, KiB - 1),
        ([], "flops", 1000, 10),
        (["5%"], "peak", 100 * MiB, 5 * MiB),
        (["5 %"], "peak", 100, KiB - 1),
        ([0.07], "flops", 100, 7),
        ([0], "peak", MiB, 0),
        (["0%"], "peak", MiB, 0),
        (["16 B"], "peak", MiB, 16),
        (["1 MiB"], "flops", 1000, 10),
        (["2 kFLOP"], "flops", 1000, 2000),
        (["2%, flops=0"], "peak", 100 * MiB, 2 * MiB),
        (["2%,FLOPS = 0"], "flops_backward", 1000, 0),
        (["flops=0\nflops_backward=10%"], "flops_backward", 1000, 100),
        ([{"default": "3%", "peak": "2 KiB"}], "weights", 100 * MiB, 3 * MiB),
        ([{"flops": 0}, "4%"], "peak", 100 * MiB, 4 * MiB),
        (["2%", "peak=4%"], "peak", 100 * MiB, 2 * MiB),
    ],
)
def test_the_largest_change_allowed(settings, figure, baseline, most):
    tolerance = tolerance_for(figure, [parse_tolerances(setting) for setting in settings])
    for sign in (1, -1):
        assert tolerance.allows(figure, baseline, baseline + sign * most)
        assert not tolerance.allows(figure, baseline, baseline + sign * (most + 1))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (1, "Write '1%' for a percentage, or '1 B' for an amount"),
        ({"flops": 5}, "or '5 FLOP'"),
        ("1,5%", "its comma may mark decimals"),
        ("-5%", "negative"),
        ("5 percent", "Did you mean '5%'?"),
        ("", "empty"),
        ("peak=1%, Peak=2%", "sets the peak tolerance twice"),
        ("peak: 5%", "such as '2%, flops=0'"),
        ("wieghts=1%", "Did you mean 'weights'?"),
        ("rss=1%", "rss is not kept in baselines"),
        ("flops=1 MiB", "not a number of FLOPs"),
    ],
)
def test_an_ambiguous_or_wrong_tolerance_is_refused_with_the_cause(value, cause):
    with pytest.raises(SettingError, match=re.escape(cause)):
        parse_tolerances(value)
