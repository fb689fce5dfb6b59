"""What the calls of a step at one size have shown, in terms that hold across sizes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from pytest_torchmem.analysis.measurement_builder import MeasurementBuilder
from pytest_torchmem.analysis.scaling.lifetimes import Lifetime
from pytest_torchmem.analysis.scaling.operators import Padding
from pytest_torchmem.events import SourceLine
from pytest_torchmem.measurement import Measurement


class Site(NamedTuple):
    """An operator on a line, in any layer. For what is older than the step, only its role."""

    operator: str
    line: SourceLine | None = None
    caller: SourceLine | None = None


class Slot(NamedTuple):
    """What identifies a `Lifetime` at every size that runs the same operators."""

    start: int
    end: int
    site: Site
    layer: str | None
    operators: int


class Part(NamedTuple):
    """One `Lifetime`, with names."""

    slot: Slot
    amount: int
    line: SourceLine | None
    """The one to show for it."""
    padding: Padding | None


class FigureSample(NamedTuple):
    """One figure at one size."""

    n: int
    amount: int
    parts: list[Part]
    other_calls: Sequence[list[Part]] = ()
    """Only if calls at this size differed, by chance as far as we can tell."""
    grows: bool = False
    """Each call at this size had as much more as the one before."""


class SizeSample(NamedTuple):
    """All figures at one size."""

    n: int
    measurement: Measurement
    figures: Mapping[str, Mapping[str, FigureSample]]
    """By device and figure."""
    sized_by_values: str | None
    """As in `OperatorWatch`."""


def outline(lifetimes: Sequence[Lifetime]) -> list[tuple[int, int, int]]:
    """Equal for calls that agree, even if each has modules of its own."""
    return sorted((one.start, one.end, one.amount) for one in lifetimes)


def sample_of(
    n: int,
    amount: int,
    measured: Sequence[Lifetime],
    calls: Sequence[Sequence[Lifetime]],
    builder: MeasurementBuilder,
) -> FigureSample:
    """``calls`` are those that should have agreed, in their order. ``measured`` is one of them."""
    if all(outline(one) == outline(measured) for one in calls if one is not measured):
        return FigureSample(n, amount, _parts_of(measured, builder))
    if increments := _increments(calls):
        # The size of growing state tells of all earlier calls. Only its increment tells of this n.
        pairs = zip(_parts_of(measured, builder), increments, strict=True)
        parts = [part._replace(amount=increment or part.amount) for part, increment in pairs]
        return FigureSample(n, amount, parts, grows=True)
    others = [_parts_of(one, builder) for one in calls if one is not measured]
    return FigureSample(n, amount, _parts_of(measured, builder), others)


def _increments(calls: Sequence[Sequence[Lifetime]]) -> list[int] | None:
    """By how much each amount grows with every call, if that is all that sets the calls apart."""
    if len({tuple((one.start, one.end) for one in call) for call in calls}) > 1:
        return None
    increments: list[int] = []
    for same in zip(*calls, strict=True):
        steps = {after.amount - before.amount for before, after in pairwise(same)}
        if len(steps) > 1 or min(steps) < 0:
            return None
        increments += steps
    return increments


def _parts_of(lifetimes: Sequence[Lifetime], builder: MeasurementBuilder) -> list[Part]:
    return [_part_of(one, builder) for one in lifetimes]


def _part_of(lifetime: Lifetime, builder: MeasurementBuilder) -> Part:
    origin, owners = lifetime.cause
    layer = builder.tree.innermost(lifetime.cause)
    if origin and lifetime.is_new:
        site = Site(origin.operator or "(no operator)", origin.line, origin.caller)
    else:
        # Optimizer state has an origin only at the size whose warm-up has made it.
        role = owners[0].role.value if owners else "collectives" if lifetime.is_new else "tracked"
        site, layer = Site(f"({role})"), layer if owners else None
    line = origin.line if origin else None if layer is None else builder.call_sites.get(layer)
    name = None if layer is None else builder.tree.names[layer]
    slot = Slot(lifetime.start, lifetime.end, site, name, lifetime.operators)
    return Part(slot, lifetime.amount, line, lifetime.padding)
