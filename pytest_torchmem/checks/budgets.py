"""Fixed upper limits on figures."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_torchmem.curves import parse_size, why_no_curve
from pytest_torchmem.errors import SettingError
from pytest_torchmem.figures import parse_figure, unit_of
from pytest_torchmem.measurement import Measurement, curves_of, figures_of


class Budget(NamedTuple):
    """An upper limit on one figure."""

    figure: str
    limit: int
    inherited: bool
    """Set on a class or module, where it may cover tests that do not have this figure."""
    at: int | None = None
    """The size n at which it holds, for ``measure_scaling``."""

    def amount_in(self, measurement: Measurement) -> int | None:
        """What it limits, or ``None`` if this measurement does not have that."""
        if self.at is None:
            return figures_of(measurement, [self.figure]).get(self.figure)
        curve = curves_of(measurement).get(self.figure)
        return curve.at(self.at) if curve else None

    def is_estimate_in(self, measurement: Measurement) -> bool:
        curve = curves_of(measurement).get(self.figure)
        if self.at is None or curve is None:
            return False
        return not (curve.is_exact or self.at in dict(curve.measured))


def parse_budgets(
    positional: Sequence[object], keywords: Mapping[str, object], *, inherited: bool
) -> list[Budget]:
    """Those of one marker."""
    limits = _parse_limits(positional, {k: v for k, v in keywords.items() if k != "at"})
    at = None
    if keywords.get("at") is not None:
        try:
            at = parse_size(keywords["at"], "at")
        except ValueError as error:
            raise SettingError(f"{error} It is the size n for measure_scaling.") from None
        if refusal := next(filter(None, map(why_no_curve, limits)), None):
            raise SettingError(refusal)
    return [Budget(figure, limit, inherited, at) for figure, limit in limits.items()]


def _parse_limits(positional: Sequence[object], keywords: Mapping[str, object]) -> dict[str, int]:
    if len(positional) > 1:
        raise SettingError("only the limit on peak may go unnamed; write the rest as figure=limit.")
    limits = {}
    for name, value in [*(("peak", value) for value in positional), *keywords.items()]:
        figure = parse_figure(name)
        if figure in limits:
            raise SettingError(f"{figure} has two limits.")
        try:
            limits[figure] = unit_of(figure).parse(value)
        except SettingError as error:
            raise SettingError(f"{figure}={error}") from None
    if not limits:
        raise SettingError("it sets no limit. Write, for example, memory_budget(peak='64 MiB').")
    return limits
