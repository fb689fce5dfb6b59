"""The ``memory_budget`` and ``torchmem`` markers."""

from collections.abc import Iterator
from typing import NamedTuple

import pytest

from pytest_torchmem.checks.budgets import Budget, parse_budgets
from pytest_torchmem.checks.tolerances import Tolerances, parse_tolerances
from pytest_torchmem.errors import SettingError
from pytest_torchmem.figures import FIGURES
from pytest_torchmem.plugin.detection import count_markers
from pytest_torchmem.text.suggestions import suggest

_SETTINGS = ("tolerance", "baseline")


class MarkerSettings(NamedTuple):
    """What all the markers of one test say."""

    present: bool
    budgets: list[Budget]
    tolerances: list[Tolerances]
    """Closest first."""
    baseline: bool


def read_markers(item: pytest.Item) -> MarkerSettings:
    """Merges the markers of the test, its class and its module; the closest wins."""
    budgets: dict[tuple[str, int | None], Budget] = {}
    tolerances, baseline = [], None
    for node, mark in _closest_first(item):
        try:
            if mark.name == "memory_budget":
                _check_budget_marker(mark)
                for budget in parse_budgets(mark.args, mark.kwargs, inherited=node is not item):
                    budgets.setdefault((budget.figure, budget.at), budget)
            elif mark.name == "torchmem":
                _check_torchmem_marker(mark)
                if mark.kwargs.get("tolerance") is not None:
                    tolerances.append(parse_tolerances(mark.kwargs["tolerance"]))
                if baseline is None:
                    baseline = mark.kwargs.get("baseline")
        except SettingError as error:
            raise SettingError(f"{item.nodeid}: @pytest.mark.{mark.name}: {error}") from None
    present = count_markers(item) > 0
    return MarkerSettings(present, list(budgets.values()), tolerances, baseline is not False)


def _closest_first(item: pytest.Item) -> Iterator[tuple[object, pytest.Mark]]:
    """pytest's own order has a function before its parameter, and a class before its subclass."""
    for node in item.iter_parents():
        closer: list[object] = []
        if callspec := getattr(node, "callspec", None):
            closer += callspec.marks
        elif isinstance(node, pytest.Class):
            for cls in node.obj.__mro__:
                own = vars(cls).get("pytestmark", [])
                closer += own if isinstance(own, list) else [own]
        places = [id(getattr(mark, "mark", mark)) for mark in closer]
        places += map(id, node.own_markers)
        for mark in sorted(node.own_markers, key=lambda mark: places.index(id(mark))):
            yield node, mark


def _check_budget_marker(mark: pytest.Mark) -> None:
    for name in _SETTINGS:
        if name in mark.kwargs:
            hint = f"Did you mean torchmem({name}={mark.kwargs[name]!r})?"
            raise SettingError(f"a budget is exact, and has no baseline. {hint}")


def _check_torchmem_marker(mark: pytest.Mark) -> None:
    if mark.args:
        raise SettingError(f"it takes only keywords. Did you mean tolerance={mark.args[0]!r}?")
    for name, value in mark.kwargs.items():
        if name in FIGURES or name == "at":
            raise SettingError(f"it sets no limits. Did you mean memory_budget({name}={value!r})?")
        if name not in _SETTINGS:
            raise SettingError(f"there is no setting named {name!r}. {suggest(name, _SETTINGS)}")
        if name == "baseline" and not isinstance(value, bool):
            raise SettingError(f"baseline must be True or False, not {value!r}.")
