"""The table of layers in a printed measurement."""

from collections import defaultdict
from collections.abc import Mapping

from pytest_torchmem.figures import Layer, unit_of
from pytest_torchmem.text.layer_names import one_name_for, repeated, told_apart
from pytest_torchmem.text.tables import layer_label, table

_COLUMNS = ("weights", "activations", "peak", "flops")
_WIDTH = 44
_NEARLY_ALL = 0.95


def layer_lines(layers: Mapping[str, Layer], most: int) -> list[str]:
    """If not all fit, repeated layers are summed, and wrappers make way for what they wrap."""
    groups = [[name] for name in layers]
    if len(layers) > most:
        groups = repeated(layers, lambda name: _label(name, layers), lambda name: layers[name].peak)
        wrappers = _wrappers(groups, layers)
        groups = [group for group in groups if not wrappers.issuperset(group)]
        largest = sorted(groups, key=lambda group: -_sum("peak", group, layers))[:most]
        groups = [group for group in groups if group in largest]
    labels = [one_name_for([_label(name, layers) for name in group]) for group in groups]
    rows = [
        [label, *(_cell(column, group, layers) for column in _COLUMNS)]
        for label, group in zip(told_apart(labels, _WIDTH), groups, strict=True)
    ]
    lines = table(rows, "<>>>>", ["layer", *_COLUMNS])
    if more := len(layers) - sum(map(len, groups)):
        lines.append(f"and {more} more in .layers")
    return lines


def _wrappers(groups: list[list[str]], layers: Mapping[str, Layer]) -> set[str]:
    """Those whose row would repeat another's: the model's, or that of a child or of like ones."""
    found = set()
    for group in groups:
        siblings: dict[str, list[str]] = defaultdict(list)
        for name in filter(None, group):
            siblings[name.rpartition(".")[0]].append(name)
        for parent, names in siblings.items():
            if parent in layers and _is_nearly_all(names, parent, layers):
                found.add(parent)
    if "" in found:
        found |= {name for name in layers if _is_nearly_all([name], "", layers) and "." in name}
    return found - {""}


def _is_nearly_all(names: list[str], parent: str, layers: Mapping[str, Layer]) -> bool:
    return all(
        _sum(column, names, layers) >= _NEARLY_ALL * _sum(column, [parent], layers)
        for column in _COLUMNS
    )


def _label(name: str, layers: Mapping[str, Layer]) -> str:
    return layer_label(name, layers[name].class_name)


def _sum(column: str, names: list[str], layers: Mapping[str, Layer]) -> int:
    return sum(getattr(layers[name], column) or 0 for name in names)


def _cell(column: str, names: list[str], layers: Mapping[str, Layer]) -> str:
    if getattr(layers[names[0]], column) is None:
        return "-"
    return unit_of(column).format(_sum(column, names, layers))
