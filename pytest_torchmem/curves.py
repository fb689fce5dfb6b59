"""How a figure grows with a size n, as plain values that baselines and reports can keep."""

from typing import NamedTuple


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
    """At the largest size that was measured."""
    operator: str
    layer: str | None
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
        return max(0, *(one.at(n) for one in self.polynomials))
