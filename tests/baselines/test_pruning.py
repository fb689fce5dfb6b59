import pytest

from pytest_torchmem.baselines.pruning import unused_by_passed_test
from tests.checks.samples import key


def keys(text):
    return [key("test_a", *word.split("@")) for word in text.split()]


@pytest.mark.parametrize(
    ("recorded", "made", "stale"),
    [
        ("a@cpu b@cpu", "a@cpu", "b@cpu"),
        ("a@cpu a@cuda b@cuda", "a@cpu", ""),
        ("a@cpu a@cuda b@cpu b@cuda", "a@cuda", "b@cuda"),
        ("a@cpu a@cuda a@simulated:h100", "", "a@cpu a@simulated:h100"),
        ("a@simulated:a100", "a@simulated:h100", ""),
    ],
)
def test_a_run_speaks_only_for_the_devices_that_it_could_use(recorded, made, stale):
    unused = unused_by_passed_test("a.json", keys(recorded), keys(made))
    assert [entry.key for entry in unused if not entry.keep_reason] == keys(stale)
