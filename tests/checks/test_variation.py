"""How often a recorded range fails a later run, and how often it lets growth through."""

import random

import pytest

from pytest_torchmem.checks.variation import merge_runs
from tests.reports.samples import measurement

DRAWS = {
    "narrow": lambda rng: rng.randint(1000, 1100),
    "twofold": lambda rng: rng.randint(1000, 2000),
    "normal": lambda rng: round(rng.gauss(1000, 50)),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize(("runs", "most_flakes"), [(5, 0.01), (10, 0.002)])
def test_a_range_rarely_flakes_and_always_catches_fourfold_growth(draw, runs, most_flakes):
    rng, flakes = random.Random(0), 0
    later = [draw(rng) * 1024 for _ in range(200)]
    for _ in range(200):
        merged = merge_runs([measurement(draw(rng)) for _ in range(runs)], automatic=False)
        low, high = merged.entry.range_of("peak")
        flakes += sum(not low <= peak <= high for peak in later)
        assert high < 4 * min(later)
    assert flakes / 200**2 <= most_flakes
