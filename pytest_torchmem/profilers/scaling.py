"""``measure_scaling``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import SupportsIndex

from torch import nn

from pytest_torchmem import notes
from pytest_torchmem.analysis.scaling.calls import CallsAtOneSize
from pytest_torchmem.analysis.scaling.fitting import curves_from
from pytest_torchmem.analysis.scaling.samples import SizeSample
from pytest_torchmem.curves import FEWEST_SIZES, Curve, parse_size, why_no_curve
from pytest_torchmem.figures import FIGURES, parse_figure, unit_of
from pytest_torchmem.measurement import Measurement, MeasureOptions, curves_of
from pytest_torchmem.multiprocess.child_results import parents_options, send_to_parent
from pytest_torchmem.notes import Note
from pytest_torchmem.profilers.measure import checked_name, find_tracked, set_up
from pytest_torchmem.profilers.simulate import raise_if_out_of_memory, with_headroom
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.text.tables import note_lines, short_path, shorten, table

_LINES_IN_STR = 5
# These compare something with the peak, so they say nothing of a larger size.
_ABOUT_ONE_SIZE = (notes.LARGE_WORKSPACE.code, notes.UNTRACKED_TENSORS.code, notes.FITS.code)


@dataclass(frozen=True, repr=False)
class Scaling:
    """How the figures of a step grow with a size n."""

    measurements: Mapping[int, Measurement]
    """By size, smallest first."""
    notes: tuple[Note, ...]

    def degree(self, figure: str) -> int:
        """The highest power of n in this figure, for large n."""
        __tracebackhide__ = True
        return self._curve(figure).degree

    def predict(self, figure: str, n: SupportsIndex) -> int:
        """The figure at size ``n``, in bytes or FLOPs."""
        __tracebackhide__ = True
        return self._curve(figure).at(parse_size(n, "n"))

    def is_exact(self, figure: str) -> bool:
        """If not, its predictions are estimates, and a note says why."""
        __tracebackhide__ = True
        return self._curve(figure).is_exact

    @property
    def _largest(self) -> Measurement:
        return self.measurements[max(self.measurements)]

    def _curve(self, figure: str) -> Curve:
        __tracebackhide__ = True
        figure, curves = parse_figure(figure), curves_of(self._largest)
        if figure not in curves:
            absent = f"this step has no {figure}. {FIGURES[figure].if_absent}".rstrip()
            raise ValueError(why_no_curve(figure) or absent)
        return curves[figure]

    def __repr__(self) -> str:
        sizes = f"n={min(self.measurements)} to {max(self.measurements)}"
        return f"<Scaling {self._largest.name!r}: peak grows as n^{self.degree('peak')}, {sizes}>"

    def __str__(self) -> str:
        largest, curves = self._largest, curves_of(self._largest)
        sizes = [min(self.measurements), *(max(self.measurements) * k for k in (1, 10, 100))]
        rows = []
        for figure, curve in curves.items():
            if curve.at(sizes[-1]):
                marks = ["", "", *["" if curve.is_exact else "~"] * 2]
                amounts = [unit_of(figure).format(curve.at(n)) for n in sizes]
                rows.append([figure, f"n^{curve.degree}", *map(str.__add__, marks, amounts)])
        headers = [f"{largest.name} on {largest.device}", "degree", *(f"n={n:,}" for n in sizes)]
        lines = [
            (
                f"n^{one.degree}",
                one.operator,
                one.layer or "",
                f"{short_path(one.filename)}:{one.lineno}" if one.filename else "",
                shorten(one.text, 80),
            )
            for one in curves["peak"].lines[:_LINES_IN_STR]
        ]
        parts = [
            table(rows, "<>>>>>", headers),
            ["fastest-growing tensors", *table(lines, "<<<<<")] if lines else [],
            note_lines(self.notes),
        ]
        return "\n\n".join("\n".join(part) for part in parts if part)


def measure_scaling(
    step: Callable[[int], object],
    *tracked: object,
    sizes: Iterable[SupportsIndex],
    name: str | None = None,
) -> Scaling:
    """Measure ``step(n)`` at each of the ``sizes``, and find how each figure grows with n.

    Each size gets a warm-up call. A figure of degree d needs d + 2 sizes to be exact.
    """
    __tracebackhide__ = True
    return measure_scaling_with(MeasureOptions(), step, tracked, sizes, name)


def measure_scaling_with(
    options: MeasureOptions,
    step: Callable[[int], object],
    tracked: Sequence[object],
    sizes: Iterable[SupportsIndex],
    name: str | None,
) -> Scaling:
    """`measure_scaling`, with the plugin's options."""
    __tracebackhide__ = True
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            "the first argument of measure_scaling must be a function that runs one step at a "
            f"size n, not this {type(step).__name__}."
        )
    ordered, name, found = _checked_sizes(sizes), checked_name(name), find_tracked(tracked)
    options = parents_options() or options
    samples: list[SizeSample] = []
    for n in ordered:
        samples.append(_measure_size(options, step, found, n, name, samples))
    curves, estimates = untraced(curves_from, samples)
    measurements = {one.n: one.measurement for one in samples}
    largest = samples[-1].measurement
    all_notes = list(largest.notes)
    for sample in reversed(samples):
        known = {*_ABOUT_ONE_SIZE, *(note.code for note in all_notes)}
        all_notes += [note for note in sample.measurement.notes if note.code not in known]
    largest = replace(largest, notes=(*estimates, *all_notes), _curves=curves)
    send_to_parent(largest)
    return Scaling(measurements | {ordered[-1]: largest}, largest.notes)


def _checked_sizes(sizes: object) -> list[int]:
    __tracebackhide__ = True
    example = "such as sizes=[16, 32, 48, 64]"
    if not isinstance(sizes, Iterable) or isinstance(sizes, str | bytes):
        raise TypeError(f"sizes must be several whole numbers, {example}, not {sizes!r}.")
    # Ascending, so that a cache which only grows is no larger than this size makes it.
    ordered = sorted(parse_size(one, "each size") for one in sizes)
    if repeated := [one for one, following in pairwise(ordered) if one == following]:
        raise ValueError(f"sizes must all differ, but {repeated[0]} is repeated.")
    if len(ordered) < FEWEST_SIZES:
        raise ValueError(
            f"measure_scaling needs at least {FEWEST_SIZES} sizes, and got {len(ordered)}. "
            f"A figure of degree d needs d + 2, {example} for a quadratic one."
        )
    return ordered


def _measure_size(
    options: MeasureOptions,
    step: Callable[[int], object],
    tracked: list[object],
    n: int,
    name: str,
    earlier: Sequence[SizeSample],
) -> SizeSample:
    __tracebackhide__ = True
    analysis, recorder = set_up(options, tracked, flops=True)
    calls = CallsAtOneSize(analysis, earlier, timeline=options.timeline)
    with recorder:
        while True:
            recorder.begin_step()
            step(n)
            recorder.end_step()
            untraced(calls.add)
            if calls.log.garbage_would_count:
                recorder.collect_garbage()
            if calls.is_enough:
                break
            analysis.begin_step()
            recorder.end_warmup()
            analysis.end_warmup()
    measurement = with_headroom(analysis.measurement(name, calls.step))
    raise_if_out_of_memory(measurement)
    return calls.sample(n, measurement)
