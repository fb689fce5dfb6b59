"""How advice names lines and layers."""

import re
from collections import defaultdict
from collections.abc import Iterable

from pytest_torchmem.analysis.advice.lifetimes import ModuleRun, OperatorRun, StepLifetimes
from pytest_torchmem.events import SourceLine
from pytest_torchmem.text.tables import short_path

_MOST_NAMES = 4


def place(line: SourceLine) -> str:
    return f"{short_path(line.filename)}:{line.lineno}"


def at_line(line: SourceLine | None) -> str:
    return f" at {place(line)}" if line else ""


def layers_named(step: StepLifetimes, modules: Iterable[ModuleRun]) -> str:
    """Such as ``layers.0-31.mlp (LlamaMLP)``."""
    by_class: dict[str, dict[str, None]] = defaultdict(dict)
    for module in modules:
        by_class[step.class_of(module)][step.names.get(module.layer) or "the model"] = None
    labels = []
    for class_name, names in list(by_class.items())[:_MOST_NAMES]:
        folded = _folded(list(names))
        more = f" and {len(folded) - _MOST_NAMES} more" if len(folded) > _MOST_NAMES else ""
        noun = ("layers " if len(names) > 1 else "layer ") if folded[0][0].isdecimal() else ""
        labels.append(f"{noun}{', '.join(folded[:_MOST_NAMES])}{more} ({class_name})")
    return " and ".join(labels) + " and others" * (len(by_class) > _MOST_NAMES)


def is_in_transformers(operators: Iterable[OperatorRun]) -> bool:
    """Its models have switches for checkpointing and attention, so nobody edits their code."""
    files = {run.line.filename for run in operators if run.line}
    return any(re.search(r"[\\/]transformers[\\/]models[\\/]", name) for name in files)


def _folded(names: list[str]) -> list[str]:
    """Joins those that differ only in one number, where the numbers have no gap."""
    paths = [tuple(name.split(".")) for name in names]
    for index in reversed(range(max(map(len, paths)))):
        groups: dict[object, list[tuple[str, ...]]] = defaultdict(list)
        for path in paths:
            is_number = index < len(path) and path[index].isdecimal()
            groups[(path[:index], path[index + 1 :]) if is_number else path].append(path)
        paths = []
        for group in groups.values():
            numbers = sorted(int(path[index]) for path in group) if len(group) > 1 else []
            if numbers and numbers[-1] - numbers[0] == len(numbers) - 1:
                span = f"{numbers[0]}-{numbers[-1]}"
                paths.append((*group[0][:index], span, *group[0][index + 1 :]))
            else:
                paths += group
    return [".".join(path) for path in paths]
