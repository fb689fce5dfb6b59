"""A figure as a function of n, where every size has the same lifetimes."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from pytest_torchmem.analysis.scaling.polynomials import (
    Terms,
    rounded,
    sum_of,
    times,
    upper_envelope,
)
from pytest_torchmem.analysis.scaling.samples import FigureSample, Part, Site, Slot
from pytest_torchmem.analysis.scaling.series import (
    Certainty,
    Fit,
    Series,
    estimate,
    exact_fit,
    shape_fit,
)


class FittedPart(NamedTuple):
    part: Part
    """As it is at the largest size."""
    fit: Fit


class FittedFigure(NamedTuple):
    envelope: list[Terms]
    """The figure is the largest of these."""
    parts: list[FittedPart]


def _by_slot(sample: FigureSample) -> dict[Slot, list[Part]]:
    parts = defaultdict(list)
    for part in sample.parts:
        parts[part.slot].append(part)
    return parts


def replay(samples: Sequence[FigureSample]) -> FittedFigure | None:
    """Fits each part, and adds them up at each moment. ``None`` if the lifetimes differ."""
    sizes, slots = tuple(one.n for one in samples), [_by_slot(one) for one in samples]
    if any(one.keys() != slots[0].keys() for one in slots):
        return None
    by_site: dict[Site, list[tuple[Part, Series]]] = defaultdict(list)
    fitted = []
    for slot in slots[-1]:
        parts = [one[slot] for one in slots]
        # A loop of allocations gives more with each size.
        if len(set(map(len, parts))) > 1:
            return None
        # A kernel's results may come in another order at another size.
        total = tuple(sum(part.amount for part in one) for one in parts)
        if exact_fit(sizes, total) is not None and not any(part.padding for part in parts[-1]):
            by_site[slot.site].append((parts[-1][0]._replace(amount=total[-1]), total))
            continue
        for same in zip(*parts, strict=True):
            if fit := _padded_fit(sizes, same):
                fitted.append(FittedPart(same[-1], fit))
            else:
                by_site[slot.site].append((same[-1], tuple(part.amount for part in same)))
    for members in by_site.values():
        fits = _fit_together(sizes, [series for _, series in members])
        fitted += [FittedPart(part, fit) for (part, _), fit in zip(members, fits, strict=True)]
    return FittedFigure(upper_envelope(_moments(fitted)), fitted)


def _padded_fit(sizes: Series, parts: Sequence[Part]) -> Fit | None:
    """For a part that a kernel is known to have rounded. Its amounts alone may look exact."""
    paddings = [part.padding for part in parts if part.padding]
    amounts = tuple(part.amount for part in parts)
    if len(paddings) < len(parts) or len({one.rows for one in paddings}) == 1:
        return None
    unpadded = tuple(one.unpadded or amount for one, amount in zip(paddings, amounts, strict=True))
    if unpadded == amounts and len(exact_fit(sizes, amounts) or ()) > 1:
        return None
    fit = shape_fit(sizes, unpadded)
    return Fit(fit.terms if fit else estimate(sizes, unpadded), Certainty.ROUNDED)


def _fit_together(sizes: Series, members: Sequence[Series]) -> list[Fit]:
    """The parts of one site. Those that follow the data, as experts' shares do, are pooled.

    Among hundreds of such parts, one is bound to look quadratic. Their sum does not.
    """
    fits = [shape_fit(sizes, one) for one in members]
    if all(fit and fit.certainty is Certainty.EXACT for fit in fits):
        return [fit for fit in fits if fit]
    if None in fits and exact_fit(sizes, _total(members)) is not None:
        fits = [None] * len(members)
    pooled = _total([one for one, fit in zip(members, fits, strict=True) if fit is None])
    terms = estimate(sizes, pooled) if pooled else ()
    return [
        fit or Fit(rounded(times(terms, Fraction(one[-1], pooled[-1]))), Certainty.IRREGULAR)
        for one, fit in zip(members, fits, strict=True)
    ]


def _total(members: Sequence[Series]) -> Series:
    return tuple(map(sum, zip(*members, strict=True)))


def _moments(fitted: Sequence[FittedPart]) -> list[Terms]:
    changes: dict[int, list[Terms]] = defaultdict(list)
    for part, fit in fitted:
        changes[part.slot.start].append(fit.terms)
        changes[part.slot.end].append(times(fit.terms, -1))
    moments: list[Terms] = [()]
    for moment in sorted(changes):
        moments.append(sum_of([moments[-1], *changes[moment]]))
    return moments[1:-1]
