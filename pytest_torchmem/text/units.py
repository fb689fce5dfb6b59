"""Sizes and FLOP counts, as people type them and as we print them."""

import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

from pytest_torchmem.errors import SettingError
from pytest_torchmem.text.suggestions import suggest

_LONGEST = 100
_QUANTITY = re.compile(
    r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([^\W\d_]*|%)", re.I
)


def split_quantity(value: object) -> tuple[Fraction, str]:
    """The exact number in ``value``, and the unit after it (perhaps empty)."""
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise SettingError(f"{value!r} is neither a number nor a text such as '64 MiB'.")
    text = str(value).strip()
    if re.search(r"\d,\d", text):
        raise SettingError(
            f"{value!r} is ambiguous: its comma may mark decimals or thousands. "
            "Write decimals with a point, and thousands with no comma."
        )
    match = _QUANTITY.fullmatch(text) if len(text) <= _LONGEST else None
    if match is None:
        raise SettingError(f"{value!r} is not a finite number with an optional unit.")
    number = Fraction(match[1].replace("_", ""))
    if number < 0:
        raise SettingError(f"{value!r} is negative.")
    return number, match[2]


@dataclass(frozen=True, eq=False)
class Unit:
    """Bytes or FLOPs: parses and formats amounts of it."""

    noun: str
    printed: dict[str, int]
    """The suffixes that output uses, smallest first, with their factors."""
    also_read: dict[str, int]

    def factor(self, suffix: str) -> int | None:
        spellings = {"": 1, **self.printed, **self.also_read}
        return {name.casefold(): n for name, n in spellings.items()}.get(suffix.casefold())

    def parse(self, value: object) -> int:
        number, suffix = split_quantity(value)
        factor = self.factor(suffix)
        if factor is None:
            raise SettingError(f"{value!r} is not a number of {self.noun}. {self._hint(suffix)}")
        if factor == 1 and number.denominator != 1:
            raise SettingError(f"{value!r} is not a whole number of {self.noun}. Add a unit.")
        return int(number * factor)

    def _hint(self, suffix: str) -> str:
        if self.factor(suffix + "iB"):
            return f"Did you mean '{suffix.upper()}iB' or '{suffix.upper()}B'?"
        return suggest(suffix, [*self.printed, *(n for n in self.also_read if n.endswith("B"))])

    def format(self, amount: int) -> str:
        for suffix, factor in reversed(self.printed.items()):
            if factor > 1 and abs(amount) >= factor:
                return f"{amount / factor:.1f} {suffix}"
        return self.format_exactly(amount)

    def format_exactly(self, amount: int) -> str:
        return f"{amount:,} {next(iter(self.printed))}"

    def format_change(self, change: int) -> str:
        return ("+" if change > 0 else "") + self.format(change)

    def format_pair(self, first: int, second: int) -> tuple[str, str]:
        """Both amounts, in full where rounding would make different ones look the same."""
        if first != second and self.format(first) == self.format(second):
            return self.format_exactly(first), self.format_exactly(second)
        return self.format(first), self.format(second)


_POWERS = {prefix: power for power, prefix in enumerate("kMGTP", start=1)}

BYTES = Unit(
    "bytes",
    printed={"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30},
    also_read={"byte": 1, "bytes": 1, "TiB": 2**40, "PiB": 2**50}
    | {f"{prefix}B": 1000**power for prefix, power in _POWERS.items()},
)
FLOPS = Unit(
    "FLOPs",
    printed={"FLOP": 1} | {f"{prefix}FLOP": 1000**power for prefix, power in _POWERS.items()},
    also_read={"FLOPs": 1}
    | {prefix + rest: 1000**power for prefix, power in _POWERS.items() for rest in ("", "FLOPs")},
)
