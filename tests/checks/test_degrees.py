from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.checks.comparison import compare, worst_first


def test_a_higher_degree_comes_before_any_other_regression_and_only_once():
    figures = {"retained": 0, "activations": 1, "peak": 1, "flops": 1, "flops_forward": 1}
    before = Entry(figures, {}, {}, degrees=dict.fromkeys(figures, 1))
    degrees = dict.fromkeys(figures, 2) | {"retained": 1}
    now = Entry(dict.fromkeys(figures, 10**6), {}, {}, degrees=degrees)
    found = [(one.figure, one.of_degree) for one in worst_first(compare(before, now, []))]
    assert found == [
        *((figure, True) for figure in ("peak", "activations", "flops", "flops_forward")),
        *((figure, False) for figure in figures),
    ]
