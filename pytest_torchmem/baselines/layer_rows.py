"""The short form in which a file keeps an entry's layers.

A row has a layer's own amounts, without its children's, so one change alters one line of a diff.
Layers whose rows are equal share one.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from pytest_torchmem.baselines.entries import Entry, LayerEntry
from pytest_torchmem.baselines.layer_parents import other_models, parent_of
from pytest_torchmem.baselines.name_patterns import patterns_for
from pytest_torchmem.figures import FLOP_PARTS

MODEL_KEY = "model"
"""Marks the row of a second model, whose name would otherwise make it a child of the first."""


def rows_of(entry: Entry) -> dict[str, dict[str, Any]]:
    """By pattern of names."""
    models = other_models(entry)
    own = {name: Counter(layer.amounts) for name, layer in entry.layers.items()}
    for name, layer in entry.layers.items():
        if (parent := parent_of(name, models)) in own:
            own[parent].subtract(_without_calls(layer.amounts))
    alike: dict[str, list[str]] = defaultdict(list)
    for name, layer in entry.layers.items():
        amounts = own[name]
        amounts["flops"] -= sum(amounts[part] for part in FLOP_PARTS)
        row = {"class": layer.class_name, "settings": layer.settings, MODEL_KEY: name in models}
        kept = {key: value for key, value in (row | amounts).items() if value or key == "class"}
        alike[json.dumps(kept, sort_keys=True)].append(name)
    return {one: json.loads(row) for row, names in alike.items() for one in patterns_for(names)}


def layers_from(own: Mapping[str, LayerEntry], models: set[str]) -> dict[str, LayerEntry]:
    """Adds each layer's children to it."""
    whole = {name: dict(layer.amounts) for name, layer in own.items()}
    for amounts in whole.values():
        amounts["flops"] = sum(amounts.get(part, 0) for part in ("flops", *FLOP_PARTS))
    for name in sorted(own, key=len, reverse=True):
        if (parent := parent_of(name, models)) in whole:
            above = whole[parent]
            for key, amount in whole[name].items():
                if key != "calls":
                    above[key] = above.get(key, 0) + amount
    return {
        name: LayerEntry(*own[name][:2], {key: n for key, n in whole[name].items() if n})
        for name in sorted(own)
    }


def _without_calls(amounts: Mapping[str, int]) -> dict[str, int]:
    return {key: amount for key, amount in amounts.items() if key != "calls"}
