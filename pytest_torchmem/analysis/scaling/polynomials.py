"""Exact arithmetic on polynomials in n, each a tuple of coefficients from the constant upward."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import zip_longest
from math import ceil, lcm
from typing import TypeAlias, TypeVar

from pytest_torchmem.curves import Polynomial

Terms: TypeAlias = tuple[Fraction, ...]
"""Without trailing zeros, so that the zero polynomial is empty."""
HIGHEST_DEGREE = 6
"""Of an estimate."""
_PRECISION = 2**40
_Number = TypeVar("_Number", int, Fraction)
_Scaled: TypeAlias = tuple[int, ...]


def terms_of(coefficients: Iterable[Fraction | int]) -> Terms:
    terms = [Fraction(one) for one in coefficients]
    while terms and not terms[-1]:
        terms.pop()
    return tuple(terms)


def degree_of(terms: Terms) -> int:
    return max(len(terms) - 1, 0)


def value_at(terms: Terms, n: int) -> Fraction:
    return sum((one * n**power for power, one in enumerate(terms)), Fraction(0))


def sum_of(parts: Iterable[Terms]) -> Terms:
    return terms_of(sum(same) for same in zip_longest(*parts, fillvalue=Fraction(0)))


def times(terms: Terms, factor: Fraction | int, power: int = 0) -> Terms:
    """Multiplied by ``factor * n**power``."""
    return terms_of([*[0] * power, *(one * factor for one in terms)])


def rounded(terms: Terms) -> Terms:
    """With a common denominator, so that a sum of many estimates stays short."""
    return terms_of(Fraction(ceil(one * _PRECISION), _PRECISION) for one in terms)


def shifted(coefficients: Sequence[_Number], start: int | _Number) -> list[_Number]:
    """The coefficients of ``p(start + t)``, in t."""
    result = list(coefficients)
    for done in range(len(result)):
        for index in range(len(result) - 2, done - 1, -1):
            result[index] += result[index + 1] * start
    return result


def interpolate(sizes: Sequence[int], amounts: Sequence[Fraction | int]) -> Terms:
    """The polynomial of the lowest degree through these points, by divided differences."""
    differences = [Fraction(one) for one in amounts]
    for order in range(1, len(sizes)):
        for index in range(len(sizes) - 1, order - 1, -1):
            rise = differences[index] - differences[index - 1]
            differences[index] = rise / (sizes[index] - sizes[index - order])
    terms: Terms = ()
    for size, difference in reversed(list(zip(sizes, differences, strict=True))):
        terms = sum_of([times(terms, 1, power=1), times(terms, -size), (difference,)])
    return terms


def upper_envelope(candidates: Iterable[Terms]) -> list[Terms]:
    """Those that are the largest for some whole n from 1 up. The last is so for large n."""
    unique = list(dict.fromkeys(candidates)) or [()]
    denominator = lcm(*(one.denominator for terms in unique for one in terms))
    length = max(1, *map(len, unique))
    scaled = {
        (*(int(one * denominator) for one in terms), *[0] * (length - len(terms))): terms
        for terms in unique
    }
    return [scaled[one] for one in dict.fromkeys(_largest_between(list(scaled), 1, None))]


def _largest_between(rivals: list[_Scaled], low: int, high: int | None) -> list[_Scaled]:
    """Halves the range until one polynomial is sure to be the largest on each part."""
    from_low = {one: shifted(one, low) for one in rivals}
    best = max(rivals, key=from_low.__getitem__)

    def may_overtake(rival: _Scaled) -> bool:
        lead, *growth = (a - b for a, b in zip(from_low[best], from_low[rival], strict=True))
        if high is None:
            return any(one < 0 for one in growth)
        return lead + sum(min(one, 0) * (high - low) ** k for k, one in enumerate(growth, 1)) < 0

    left = [best, *filter(may_overtake, rivals)]
    if len(left) == 1:
        return left
    middle = 2 * low if high is None else (low + high) // 2
    return _largest_between(left, low, middle) + _largest_between(left, middle + 1, high)


def as_polynomial(terms: Terms) -> Polynomial:
    denominator = lcm(*(one.denominator for one in terms))
    return Polynomial(tuple(int(one * denominator) for one in terms), denominator)
