"""Says how a model's layers differ from its baseline's, with one sentence for one edit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.checks.blame import differences, only_in
from pytest_torchmem.text.layer_names import one_name_for, repeated, told_apart
from pytest_torchmem.text.tables import layer_label, listed

_WIDTH = 48


class LayerChange(NamedTuple):
    """One edit, such as a wider model, with all the layers that show it."""

    kind: str
    """``added``, ``removed``, ``class``, ``calls``, or else the name of a setting."""
    text: str
    layers: list[str]


def layer_changes(baseline: Entry, now: Entry) -> Iterator[LayerChange]:
    for verb, entry, other in (("added", now, baseline), ("removed", baseline, now)):
        if names := only_in(entry, other):
            yield LayerChange(verb, f"layer {verb}: {_listed(names, entry)}", names)
    # By the values alone: one width is hidden_size here, and in_features there.
    alike: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for name, row in now.layers.items():
        old = baseline.layers.get(name)
        for key, before, after in differences(old, row) if old else ():
            is_size = key != "calls" and before[:1].isdigit() and after[:1].isdigit()
            alike["" if is_size else key, f"{before} -> {after}"].append((name, key))
    for (_, values), edits in alike.items():
        # The outermost layer is likeliest to have the setting that the user has edited.
        _, key = min(edits, key=lambda edit: (edit[0].count("."), bool(edit[0])))
        names = list(dict.fromkeys(name for name, _ in edits))
        shown = _outermost([name for name, own in edits if own == key])
        yield LayerChange(key, _sentence(_listed(shown, now), key, values, edits), names)


def _sentence(layers: str, key: str, values: str, edits: Sequence[tuple[str, str]]) -> str:
    if key == "class":
        return f"layer changed: {layers}: was {values.partition(' -> ')[0]}"
    if key == "frozen":
        return (
            f"layer changed: {layers}: {'now' if values.endswith('True') else 'no longer'} frozen"
        )
    others = list(dict.fromkeys(own for _, own in edits if own != key))
    likewise = f" (and so did {listed(others, 2)})" if others else ""
    return f"layer changed: {layers}: {key} {values}{likewise}"


def _outermost(names: Sequence[str]) -> list[str]:
    known = set(names)
    return [name for name in names if not any(above in known for above in ancestors_of(name))]


def ancestors_of(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _listed(names: Sequence[str], entry: Entry) -> str:
    labels = [layer_label(name, entry.layers[name].class_name) for name in names]
    folded = [one_name_for(group) for group in repeated(labels, str)]
    shown = 2 if len(folded) == 2 and sum(map(len, folded)) <= _WIDTH else 1
    return listed([*told_apart(folded[:shown], _WIDTH), *folded[shown:]], shown)
