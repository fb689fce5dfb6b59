"""How a figure grows with a size n, as plain values that baselines and reports can keep."""

import operator
from contextlib import suppress
from typing import Any, NamedTuple

FEWEST_SIZES = 3
"""Two give a line, and the third checks it."""
_NO_CURVE = {
    "leak": "only measure_steps gives it",
    "workspace": "each kernel chooses its own, by the size and the machine",
    "reserved": "CUDA's allocator rounds and reuses blocks, which follows no polynomial",
    "rss": "it differs from run to run",
    "gpu_process": "it differs from run to run",
}


class Polynomial(NamedTuple):
    """Its coefficients are ``numerators`` over one ``denominator``, from the constant upward."""

    numerators: tuple[int, ...]
    denominator: int = 1

    def at(self, n: int) -> int:
        """Rounded up."""
        total = sum(one * n**power for power, one in enumerate(self.numerators))
        return -(-total // self.denominator)


class GrowingLine(NamedTuple):
    """What one operator, on one line, adds to a figure for large n."""

    degree: int
    amount: int
    """The most that its parts of that degree hold at once, at the largest measured size."""
    operator: str
    layer: str | None
    """Of those that run the line, the one in which it grows the fastest."""
    filename: str | None
    lineno: int | None
    text: str


class Curve(NamedTuple):
    """One figure, as a function of n."""

    measured: tuple[tuple[int, int], ...]
    """Each size with its amount, smallest first."""
    degree: int
    polynomials: tuple[Polynomial, ...]
    """The figure is the largest of these: a peak may be at another moment for another n."""
    is_exact: bool
    lines: tuple[GrowingLine, ...]
    """The highest degree first, and of those the fastest to grow."""

    def at(self, n: int) -> int:
        """At a size that was measured, what was measured."""
        return dict(self.measured).get(n, max(0, *(one.at(n) for one in self.polynomials)))


def why_no_curve(figure: str) -> str | None:
    """For a figure that ``measure_scaling`` never predicts."""
    if figure not in _NO_CURVE:
        return None
    instead = "" if figure == "leak" else " Predict peak, or measure at the size that matters."
    return f"measure_scaling cannot predict {figure}: {_NO_CURVE[figure]}.{instead}"


def parse_size(value: Any, label: str) -> int:
    """Takes any kind of whole number, such as numpy's or ``1e6``, but not a bool."""
    size = 0
    with suppress(TypeError):
        is_whole_float = isinstance(value, float) and value.is_integer()
        size = int(value) if is_whole_float else operator.index(value)
    if size < 1 or isinstance(value, bool):
        raise ValueError(f"{label} must be a whole number, 1 or more, not {value!r}.")
    return size
