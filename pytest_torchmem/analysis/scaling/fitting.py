"""Makes each figure's `Curve`, and the notes on those that are estimates."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from pytest_torchmem import notes
from pytest_torchmem.analysis.scaling.lines import growing_lines
from pytest_torchmem.analysis.scaling.operators import QUERIES_PER_BLOCK
from pytest_torchmem.analysis.scaling.polynomials import (
    Terms,
    as_polynomial,
    degree_of,
    sum_of,
    upper_envelope,
    value_at,
)
from pytest_torchmem.analysis.scaling.replay import FittedFigure, replay
from pytest_torchmem.analysis.scaling.samples import FigureSample, Part, SizeSample
from pytest_torchmem.analysis.scaling.series import Certainty
from pytest_torchmem.analysis.scaling.sites import first_difference, fit_by_site
from pytest_torchmem.curves import FEWEST_SIZES, Curve
from pytest_torchmem.figures import parts_of
from pytest_torchmem.measurement import figures_of
from pytest_torchmem.notes import Note
from pytest_torchmem.text.tables import short_path


class _Reason(NamedTuple):
    """Why a curve is an estimate."""

    text: str
    remedy: str
    where: str = ""


_MEASURE_NEARER = "Measure nearer to the size that matters."
_OTHER_OPERATORS = _Reason(
    "the sizes run different operators{}, as with a loop over n, a branch or another kernel",
    _MEASURE_NEARER,
)
_VARIES = _Reason(
    "calls with the same n differ", "Inside the step, seed what is random and reset any state."
)
_FOLLOWS_DATA = _Reason(
    "the size of a tensor depends on the data{}", "Use data that gives the worst case."
)
_GROWS = _Reason("some state grows with every call", "Reset that state inside the step.")
_BY_CERTAINTY = {
    Certainty.UNCHECKED: _Reason(
        "there are too few sizes to check the degree{}", "Degree d needs d + 2 sizes."
    ),
    Certainty.ROUNDED: _Reason(
        "a size is rounded{}, as by a stride, pooling or padding to blocks",
        "Use sizes that are multiples of the stride or the block.",
    ),
    Certainty.SHRINKING: _Reason("a size falls as n grows{}", _MEASURE_NEARER),
    Certainty.IRREGULAR: _Reason(
        "a size follows no polynomial that these sizes can check{}",
        "Add sizes, and make them multiples of any stride or block.",
    ),
}


def curves_from(samples: Sequence[SizeSample]) -> tuple[dict[str, Curve], list[Note]]:
    """For the device of the largest size, which is the last."""
    largest = samples[-1].measurement
    fitted: dict[str, FittedFigure] = {}
    reasons: dict[str, _Reason] = {}
    sized_by_values = next(filter(None, (one.sized_by_values for one in samples)), None)
    for figure in figures_of(largest, samples[-1].figures[largest.device]):
        each = [
            one.figures.get(largest.device, {}).get(figure, FigureSample(one.n, 0, []))
            for one in samples
        ]
        fitted[figure], why = _fit(each, sized_by_values)
        if why:
            reasons[figure] = why
    added = [figure for figure in parts_of("total") if figure in fitted]
    envelope = upper_envelope(map(sum_of, product(*(fitted[one].envelope for one in added))))
    fitted["total"] = FittedFigure(envelope, [part for one in added for part in fitted[one].parts])
    if why := next((reasons[figure] for figure in added if figure in reasons), None):
        reasons["total"] = why
    on_device = [(one.n, one.measurement.devices.get(largest.device)) for one in samples]
    curves = {
        figure: Curve(
            tuple((n, getattr(one, figure, 0) or 0) for n, one in on_device),
            max(map(degree_of, fitted[figure].envelope)),
            tuple(map(as_polynomial, fitted[figure].envelope)),
            figure not in reasons,
            growing_lines(fitted[figure].parts),
        )
        for figure in figures_of(largest)
        if figure in fitted
    }
    return curves, _notes_on({figure: reasons[figure] for figure in curves if figure in reasons})


def _fit(
    samples: Sequence[FigureSample], sized_by_values: str | None
) -> tuple[FittedFigure, _Reason | None]:
    varies, grows = any(one.other_calls for one in samples), any(one.grows for one in samples)
    # With a dimension of 1, a view needs no copy, and one less is no tensor at all.
    usual = samples[1:] if samples[0].n == 1 and len(samples) > FEWEST_SIZES else samples
    exact = None if varies or grows else _exact_figure(samples, usual)
    if exact and not (sized_by_values and any(map(degree_of, exact.envelope))):
        return exact, None
    found = None if varies or sized_by_values else replay(usual)
    if found is None:
        found = fit_by_site(usual, follows_data=bool(sized_by_values))
        why = _OTHER_OPERATORS._replace(where=_where(first_difference(usual)))
    else:
        why = _reason_in(found) or _OTHER_OPERATORS
    if sized_by_values:
        why = _FOLLOWS_DATA._replace(where=f" ({sized_by_values})")
    elif varies or grows:
        why = _VARIES if varies else _GROWS
    if why.text != _BY_CERTAINTY[Certainty.ROUNDED].text:
        # An estimate starts from what was measured. Rounding differs by size, so it is left out.
        missing = samples[-1].amount - max(value_at(one, samples[-1].n) for one in found.envelope)
        found = found._replace(envelope=[sum_of([one, (missing,)]) for one in found.envelope])
    return found, why


def _exact_figure(
    samples: Sequence[FigureSample], checked: Sequence[FigureSample]
) -> FittedFigure | None:
    """The smaller sizes may lack a tensor that is empty there, if their figures still follow."""
    for start in range(len(samples) - FEWEST_SIZES + 1):
        found = replay(samples[start:])
        if found and not _reason_in(found) and _goes_through(found.envelope, checked):
            return found
    return None


def _goes_through(envelope: Sequence[Terms], samples: Sequence[FigureSample]) -> bool:
    return all(max(value_at(terms, one.n) for terms in envelope) == one.amount for one in samples)


def _reason_in(found: FittedFigure) -> _Reason | None:
    worst = max(found.parts, key=lambda one: (one.fit.certainty, one.part.amount), default=None)
    if worst is None or worst.fit.certainty is Certainty.EXACT:
        return None
    why = _BY_CERTAINTY[worst.fit.certainty]._replace(where=_where(worst.part))
    if padding := worst.part.padding:
        # The user cannot be expected to know a kernel's blocks.
        lengths = f"Use sequence lengths that are multiples of {QUERIES_PER_BLOCK}."
        return why._replace(remedy=lengths if padding.unpadded else _MEASURE_NEARER)
    return why


def _where(part: Part | None) -> str:
    if part is None:
        return ""
    line = f" at {short_path(part.line.filename)}:{part.line.lineno}" if part.line else ""
    return f" ({part.slot.site.operator.strip('()')}{line})"


def _notes_on(reasons: dict[str, _Reason]) -> list[Note]:
    """One for each reason."""
    figures = defaultdict(list)
    for figure, why in reasons.items():
        figures[why.text].append(figure)
    found = []
    for reason, names in figures.items():
        _, remedy, where = reasons["peak" if "peak" in names else names[0]]
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        reason = reason.format(where)
        found.append(notes.ESTIMATED_GROWTH.format(figures=listed, reason=reason, remedy=remedy))
    return found
