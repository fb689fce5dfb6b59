"""How advice names lines and layers."""

import re
from collections.abc import Iterable

from pytest_torchmem.analysis.advice.lifetimes import ModuleRun, OperatorRun, StepLifetimes
from pytest_torchmem.events import SourceLine
from pytest_torchmem.text.tables import short_path

_MOST_NAMES = 4
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def place(line: SourceLine) -> str:
    return f"{short_path(line.filename)}:{line.lineno}"


def at_line(line: SourceLine | None) -> str:
    return f" at {place(line)}" if line else ""


def layers_named(step: StepLifetimes, modules: Iterable[ModuleRun]) -> str:
    """Such as ``layers.0-31.mlp (LlamaMLP)``."""
    classes = {step.names.get(one.layer, ""): step.class_of(one) for one in modules}
    groups: dict[str, list[str]] = {}
    for name in classes:
        groups.setdefault(_INDEX.sub("#", name, count=1), []).append(name)
    folded = [one for names in groups.values() for one in _folded(names)]
    more = f" and {len(folded) - _MOST_NAMES} more" if len(folded) > _MOST_NAMES else ""
    names = ", ".join(folded[:_MOST_NAMES]) or "the model"
    return f"{names}{more} ({next(iter(classes.values()))})"


def is_in_transformers(operators: Iterable[OperatorRun]) -> bool:
    """Its models have switches for checkpointing and attention, so nobody edits their code."""
    files = {run.line.filename for run in operators if run.line}
    return any(re.search(r"[\\/]transformers[\\/]models[\\/]", name) for name in files)


def _folded(names: list[str]) -> list[str]:
    numbers = sorted(int(found[0]) for name in names if (found := _INDEX.search(name)))
    if len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return [_INDEX.sub(f"{numbers[0]}-{numbers[-1]}", names[0], count=1)]
    return names
