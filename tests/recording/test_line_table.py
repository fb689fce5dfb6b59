from pytest_torchmem.recording.tracing.line_table import working_lines


def sample(x, other):
    y = x
    result = other(
        y,
        scale=2,
        shift=-x,
        bias=x.T,
    )
    if x:
        y = None
    for _ in x:
        pass
    return result


def test_only_a_line_that_may_run_an_operator_is_marked():
    first = sample.__code__.co_firstlineno
    offsets = {lineno - first for lineno in working_lines(sample.__code__) if lineno}
    call, negation, attribute, truth_test, iteration = 2, 5, 6, 8, 10
    assert offsets == {call, negation, attribute, truth_test, iteration}
