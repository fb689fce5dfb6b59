"""The requests that one device's allocator got, in a form that can be replayed at other sizes."""

from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from math import prod

EMPTY_CACHE = -1


@dataclass
class Trace:
    """An action of 0 or more allocates the next of ``sizes``, on the stream of that number."""

    actions: "array[int]" = field(default_factory=lambda: array("q"))
    sizes: "array[int]" = field(default_factory=lambda: array("q"))

    def allocate(self, size: int, stream: int) -> int:
        """Returns the action that frees it."""
        self.actions.append(stream)
        self.sizes.append(size)
        return EMPTY_CACHE - len(self.sizes)


def interpolation(traces: Mapping[int, Trace], number: int) -> Callable[[int], Trace] | None:
    """Predicts the trace for any value of a program's argument, from those near ``number``.

    Where runs make the same requests in the same order, each size is taken for a polynomial in the
    argument. ``None`` if no other run is like that of ``number``, or if no size grows.
    """
    actions = traces[number].actions
    alike = [n for n, trace in traces.items() if trace.actions == actions]
    known = sorted(sorted(alike, key=lambda n: abs(n - number))[:3])
    series = list(zip(*(traces[n].sizes for n in known), strict=True))
    distinct = set(series)
    if not any(sizes[-1] > sizes[0] for sizes in distinct):
        return None

    def trace_at(n: int) -> Trace:
        weights = [prod(Fraction(n - b, a - b) for b in known if b != a) for a in known]
        predicted = {}
        for sizes in distinct:
            size = round(sum(weight * size for weight, size in zip(weights, sizes, strict=True)))
            # A size that levels off would come down again along its parabola.
            predicted[sizes] = min(max(size, sizes[-1] if n > known[-1] else 1), 2**62)
        return Trace(actions, array("q", map(predicted.__getitem__, series)))

    return trace_at
