"""Says how a model's layers differ from its baseline's, with one sentence for one edit."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.checks.blame import differences, only_in, own_label
from pytest_torchmem.checks.renumbering import renumbered
from pytest_torchmem.text.layer_names import one_name_for, repeated, told_apart
from pytest_torchmem.text.tables import listed

_WIDTH = 48
_SIZES = re.compile(r"\[?(\d{1,18})\]? -> \[?(\d{1,18})\]?")
_Edits = list[tuple[str, str]]
"""Each is a layer, and the name of what differs in it."""


class LayerChange(NamedTuple):
    """One edit, such as a wider model, with all the layers that show it."""

    kind: str
    """``added``, ``removed``, ``class``, ``calls``, or else the name of a setting."""
    text: str
    layers: list[str]
    resizes: bool
    """It can change the size of tensors that other layers keep."""


def layer_changes(baseline: Entry, now: Entry) -> Iterator[LayerChange]:
    baseline = renumbered(baseline, now)
    for verb, entry, other in (("added", now, baseline), ("removed", baseline, now)):
        if names := only_in(entry, other):
            has_amounts = any(entry.layers[name].amounts.keys() - {"calls"} for name in names)
            yield LayerChange(verb, f"layer {verb}: {_listed(names, entry)}", names, has_amounts)
    # By the values alone: one width is hidden_size here, and in_features there.
    alike: dict[tuple[str, str], _Edits] = defaultdict(list)
    for name, row in now.layers.items():
        old = baseline.layers.get(name)
        for key, before, after in differences(old, row) if old else ():
            values = f"{before} -> {after}"
            if key != "calls" and (sizes := _SIZES.fullmatch(values)):
                alike["", f"{sizes[1]} -> {sizes[2]}"].append((name, key))
            else:
                alike[key, values].append((name, key))
    multiples = _take_multiples(alike)
    for (_, values), edits in alike.items():
        # The outermost layer is likeliest to have the setting that the user has edited.
        _, key = min(edits, key=lambda edit: (edit[0].count("."), bool(edit[0])))
        shown = _outermost([name for name, own in edits if own == key])
        every = [*edits, *multiples[values]]
        names = list(dict.fromkeys(name for name, _ in every))
        resizes = any(_weights(baseline, name) != _weights(now, name) for name in names)
        text = _sentence(_listed(shown, now), key, values, _likewise(key, set(shown), every))
        yield LayerChange(key, text, names, resizes)


def _weights(entry: Entry, name: str) -> int:
    return entry.layers[name].amounts.get("weights", 0)


def _take_multiples(alike: dict[tuple[str, str], _Edits]) -> dict[str, _Edits]:
    """Takes out the sizes that follow from another, as an MLP's is four times the model's width."""
    sizes = {values: [*map(int, values.split(" -> "))] for key, values in alike if not key}
    multiples: dict[str, _Edits] = defaultdict(list)
    widths: dict[str, set[str]] = {}
    for values, (old, new) in sorted(sizes.items(), key=lambda item: item[1]):
        layers = {name for name, _ in alike["", values]}
        for width, its_layers in widths.items():
            before, after = sizes[width]
            if before and old % before == 0 and old * after == new * before and layers & its_layers:
                multiples[width] += alike.pop(("", values))
                break
        else:
            widths[values] = layers
    return multiples


def _sentence(layers: str, key: str, values: str, likewise: str) -> str:
    if key == "class":
        return f"layer changed: {layers}: was {values.partition(' -> ')[0]}"
    if key == "frozen":
        return (
            f"layer changed: {layers}: {'now' if values.endswith('True') else 'no longer'} frozen"
        )
    return f"layer changed: {layers}: {key} {values}{likewise}"


def _likewise(key: str, shown: Container[str], edits: _Edits) -> str:
    """The other settings that moved with ``key``: those of the layers shown, if they have any."""
    others = [(name, own) for name, own in edits if own != key]
    here = [(name, own) for name, own in others if name in shown]
    keys = list(dict.fromkeys(own for _, own in here or others))
    return f" (and so did {listed(keys, 2)}{'' if here else ' elsewhere'})" if keys else ""


def _outermost(names: Sequence[str]) -> list[str]:
    known = set(names)
    return [name for name in names if not any(above in known for above in ancestors_of(name))]


def ancestors_of(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _listed(names: Sequence[str], entry: Entry) -> str:
    labels = [own_label(name, entry) for name in names]
    folded = [one_name_for(group) for group in repeated(labels, str)]
    shown = 2 if len(folded) == 2 and sum(map(len, folded)) <= _WIDTH else 1
    return listed([*told_apart(folded[:shown], _WIDTH), *folded[shown:]], shown)
