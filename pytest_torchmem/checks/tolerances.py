"""How far a figure may move from its baseline."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from pytest_torchmem.errors import SettingError
from pytest_torchmem.figures import FIGURES, IN_BASELINES, parse_figure, unit_of
from pytest_torchmem.text.units import BYTES, FLOPS, Unit, split_quantity

# Scalars come and go between torch versions, and any growth is a large share of nothing.
_NEGLIGIBLE_BYTES = 1024
_DEFAULT_KEY = "default"


@dataclass(frozen=True)
class Tolerance:
    """An absolute amount, or a share of the baseline."""

    amount: Fraction
    unit: Unit | None = None
    """``None`` if ``amount`` is a share of the baseline."""

    def allows(self, figure: str, baseline: int, now: int) -> bool:
        change = abs(now - baseline)
        if self.unit is not None:
            return change <= self.amount
        if self.amount and unit_of(figure) is BYTES and change < _NEGLIGIBLE_BYTES:
            return True
        return change <= self.amount * baseline

    def __str__(self) -> str:
        return self.unit.format(int(self.amount)) if self.unit else f"{float(self.amount * 100):g}%"


Tolerances: TypeAlias = Mapping[str, Tolerance]
"""By figure, or under ``"default"``."""


def tolerance_for(figure: str, settings: Sequence[Tolerances]) -> Tolerance:
    """The first setting with something to say about the figure decides."""
    keys = (figure, FIGURES[figure].part_of or figure, _DEFAULT_KEY)
    for setting in settings:
        for key in keys:
            if key in setting and setting[key].unit in (None, unit_of(figure)):
                return setting[key]
    return Tolerance(Fraction(1, 100))


def parse_tolerances(value: object) -> Tolerances:
    """Reads one tolerance, a mapping by figure, or a string such as ``"2%, flops=0"``."""
    pairs: list[tuple[object, object]]
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, str):
        if ":" in value:
            # Also what pytest makes of a TOML table.
            raise SettingError(f"{value!r} has a colon. Write one string, such as '2%, flops=0'.")
        # A comma between digits belongs to the number, which will be refused as ambiguous.
        parts = [part.strip() for part in re.split(r"[\n;]|(?<!\d),|,(?!\d)", value)]
        split = [part.rpartition("=") for part in parts if part]
        pairs = [(name or _DEFAULT_KEY, amount.strip()) for name, _, amount in split]
    else:
        pairs = [(_DEFAULT_KEY, value)]
    if not pairs:
        raise SettingError("the tolerance is empty. Write, for example, '5%'.")
    tolerances = {}
    for name, amount in pairs:
        key = _parse_key(name)
        if key in tolerances:
            raise SettingError(f"{value!r} sets the {key} tolerance twice.")
        tolerances[key] = _parse_one(amount, None if key == _DEFAULT_KEY else unit_of(key))
    return tolerances


def _parse_key(name: object) -> str:
    if str(name).strip().casefold() == _DEFAULT_KEY:
        return _DEFAULT_KEY
    figure = parse_figure(name)
    if figure not in IN_BASELINES:
        raise SettingError(
            f"{figure} is not kept in baselines, so it has no tolerance. "
            f"These are: {', '.join(IN_BASELINES)}."
        )
    return figure


def _parse_one(value: object, unit: Unit | None) -> Tolerance:
    number, suffix = split_quantity(value)
    if suffix == "%":
        return Tolerance(number / 100)
    if not suffix:
        if number >= 1:
            bare = f"{float(number):.15g}"
            raise SettingError(
                f"a tolerance of {value!r} is ambiguous. Write '{bare}%' for a percentage, or "
                f"'{bare} {'FLOP' if unit is FLOPS else 'B'}' for an amount."
            )
        return Tolerance(number)
    if unit is None:
        # A bare "5M" could mean either, and a size is far likelier than the FLOPs it would be.
        unit = FLOPS if "f" in suffix.casefold() else BYTES
    if suffix.casefold().startswith(("pc", "pe")):
        raise SettingError(f"{value!r} is not a tolerance. Did you mean '{float(number):g}%'?")
    return Tolerance(Fraction(unit.parse(value)), unit)
