"""Finds how one amount, such as the size of one allocation, depends on n."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from statistics import correlation, linear_regression
from typing import NamedTuple, TypeAlias

from pytest_torchmem.analysis.scaling.noise import Points, degree_for, log_slope
from pytest_torchmem.analysis.scaling.polynomials import (
    HIGHEST_DEGREE,
    Terms,
    interpolate,
    rounded,
    shifted,
    sum_of,
    terms_of,
    times,
    value_at,
)

Series: TypeAlias = tuple[int, ...]
"""One number for each size, smallest size first."""

_STRIDES = (*range(1, 65), 128, 256, 512, 1024)
_MOST_STRIDES_OF_PADDING = 8
_CLOSE_CORRELATION = 0.9999


class Certainty(IntEnum):
    """How well a polynomial is known, best first."""

    EXACT = 0
    UNCHECKED = 1
    """It goes through every point, but there is no size to spare as a check."""
    ROUNDED = 2
    SHRINKING = 3
    IRREGULAR = 4


class Fit(NamedTuple):
    terms: Terms
    certainty: Certainty


@lru_cache(maxsize=4096)
def exact_fit(sizes: Series, amounts: Series) -> Terms | None:
    """The polynomial through all the points, if one point is left over to check it."""
    terms = interpolate(sizes, amounts)
    return terms if len(terms) < len(sizes) and _could_be_a_size(terms, sizes[0]) else None


def _could_be_a_size(terms: Terms, smallest: int) -> bool:
    """Sums of products of growing dimensions have no negative derivative. A staircase may."""
    return all(one >= 0 for one in shifted(terms, smallest))


@lru_cache(maxsize=4096)
def shape_fit(sizes: Series, amounts: Series) -> Fit | None:
    """Looks for the forms that tensors' sizes have, which take fewer points to recognize."""
    if (terms := exact_fit(sizes, amounts)) is not None:
        return Fit(terms, Certainty.EXACT)
    if all(a >= b for a, b in pairwise(amounts)):
        # Such as the padding up to a fixed length. One that is gone is no part of large n.
        return Fit(terms_of(amounts[-1:]), Certainty.SHRINKING)
    for power in range(HIGHEST_DEGREE, 0, -1):
        terms = interpolate(sizes, _divided(sizes, amounts, power))
        if len(terms) < len(sizes) and _could_be_a_size(terms, sizes[0]):
            return Fit(times(terms, 1, power), Certainty.UNCHECKED)
    if len(sizes) < 3 or not min(amounts):
        return None
    _, fit = min(_rounded_fits(sizes, amounts), default=(None, None))
    # One power that the three largest sizes share says more than a stride that happens to fit.
    for power in range(1, HIGHEST_DEGREE + 1):
        factor, *others = set(_divided(sizes[-3:], amounts[-3:], power))
        if not others and not (fit and fit.terms == times((factor,), 1, power)):
            return Fit(times((factor,), 1, power), Certainty.IRREGULAR)
    return fit


def _divided(sizes: Series, amounts: Series, power: int) -> list[Fraction]:
    return [Fraction(amount, n**power) for n, amount in zip(sizes, amounts, strict=True)]


def _rounded_fits(sizes: Series, amounts: Series) -> Iterator[tuple[tuple[float, ...], Fit]]:
    """Each way to write it as ``factor * n**power * ((n + offset) // stride) ** dimensions``.

    That is what strides, pooling and padding to blocks give. Each comes with its rank, by which
    the usual strides and offsets are the first.
    """
    for power in (0, 1, 2):
        rest = _divided(sizes, amounts, power)
        if rest[0] == rest[-1] or any(a > b for a, b in pairwise(rest)):
            continue
        unit = Fraction(
            math.gcd(*(one.numerator for one in rest)), math.lcm(*(one.denominator for one in rest))
        )
        for dimensions in (1, 2, 3, 4):
            roots = [round(float(one / unit) ** (1 / dimensions)) for one in rest]
            if [root**dimensions * unit for root in roots] != rest:
                continue
            for stride, offset, multiple in _strides_for(sizes, roots):
                # Right where n is a multiple of the stride, as large sizes tend to be.
                highest = times((unit / (multiple * stride) ** dimensions,), 1, dimensions)
                terms = terms_of(shifted(highest, offset // stride * stride))
                padding = max(offset - stride + 1, -offset, 0) / stride
                is_odd = stride.bit_count() > 1
                # Some stride fits almost any single step, and growth that stops at a window.
                if (padding and len(set(roots)) == 2) or (is_odd and roots[-1] == roots[-2]):
                    continue
                rank = (stride > 1, -dimensions, is_odd, padding)
                certainty = Certainty.UNCHECKED if stride == 1 else Certainty.ROUNDED
                yield (*rank, power, -stride), Fit(times(terms, 1, power), certainty)


def _strides_for(sizes: Series, roots: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each stride, offset and multiple for which ``(n + offset) // stride == multiple * root``."""
    for stride in _STRIDES:
        least = (sizes[-1] - sizes[0]) // (stride * (roots[-1] - roots[0]))
        for multiple in (max(least, 1), least + 1):
            lowest = [stride * multiple * root - n for n, root in zip(sizes, roots, strict=True)]
            low, high = max(lowest), min(lowest) + stride - 1
            offset = min(max(low, 0), high)
            if low <= high and abs(offset) <= _MOST_STRIDES_OF_PADDING * stride:
                yield stride, offset, multiple


@lru_cache(maxsize=4096)
def estimate(sizes: Series, amounts: Series) -> Terms:
    """A polynomial through the last point, for amounts that have none of the known forms."""
    points = [(n, amount) for n, amount in zip(sizes, amounts, strict=True) if amount > 0]
    if not amounts[-1]:
        return ()
    if terms := _fit_of_larger_sizes(points) or _power_and_constant(points):
        return terms
    (smallest, first), (largest, last) = points[0], points[-1]
    degree = degree_for(log_slope(points)[0])
    if first < last and all(a <= b for a, b in pairwise(amounts)):
        degree = max(degree, 1)
        factor = Fraction(last - first, largest**degree - smallest**degree)
    else:
        # Most tensors grow, so one that only the largest size has is taken to.
        degree = degree if len(points) > 1 else 1
        factor = Fraction(last, largest**degree)
    return _through(factor, degree, largest, last)


def _through(factor: Fraction, degree: int, n: int, amount: int) -> Terms:
    """``factor * n**degree``, and the constant that takes it through this point."""
    highest = rounded(times((factor,), 1, degree))
    return sum_of([highest, (amount - value_at(highest, n),)])


def _fit_of_larger_sizes(points: Points) -> Terms:
    """A branch or a window may have set the smaller sizes apart."""
    for start in range(len(points) - 1):
        fit = shape_fit(*zip(*points[start:], strict=True))
        if not fit or fit.certainty in (Certainty.ROUNDED, Certainty.SHRINKING):
            continue
        # Two equal amounts may be one step of a staircase.
        is_telling = len(fit.terms) > 1 or len(points) - start > 2
        if is_telling and _could_be_a_size(fit.terms, points[0][0]):
            return fit.terms
    return ()


def _power_and_constant(points: Points) -> Terms:
    """``a * n**degree + b``, if that is very close. A large b would flatten the slope of logs."""
    amounts = [float(amount) for _, amount in points]
    if len(points) < 4 or len(set(amounts)) == 1:
        return ()
    powers = {d: [float(n**d) for n, _ in points] for d in range(1, HIGHEST_DEGREE + 1)}
    degree = max(powers, key=lambda d: correlation(powers[d], amounts))
    if correlation(powers[degree], amounts) < _CLOSE_CORRELATION:
        return ()
    return _through(Fraction(linear_regression(powers[degree], amounts).slope), degree, *points[-1])
