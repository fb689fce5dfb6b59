import random
from fractions import Fraction

import pytest

from pytest_torchmem.analysis.scaling.polynomials import (
    interpolate,
    terms_of,
    upper_envelope,
    value_at,
)


def test_interpolation_finds_the_lowest_degree():
    sizes = [2, 3, 7, 20, 21]
    triangles = [n * (n + 1) // 2 + 5 for n in sizes]
    assert interpolate(sizes, triangles) == (5, Fraction(1, 2), Fraction(1, 2))


@pytest.mark.parametrize("seed", range(10))
def test_the_envelope_has_the_largest_at_every_n_and_no_other(seed):
    draw = random.Random(seed).randint
    # No two of these cross beyond 300.
    candidates = [terms_of([draw(0, 300), draw(0, 40), draw(0, 2)]) for _ in range(12)]
    kept, largest_somewhere = upper_envelope(candidates), set()
    for n in range(1, 310):
        values = {terms: value_at(terms, n) for terms in candidates}
        most = max(values.values())
        assert max(values[terms] for terms in kept) == most
        largest_somewhere |= {terms for terms in candidates if values[terms] == most}
    assert set(kept) <= largest_somewhere
