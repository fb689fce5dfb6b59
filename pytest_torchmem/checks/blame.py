"""Which layers, and which lines in them, are behind a figure or a change in it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry, LayerEntry
from pytest_torchmem.baselines.layer_parents import other_models, parent_of
from pytest_torchmem.measurement import Source, across_layers
from pytest_torchmem.text.tables import layer_label

_INDEX = re.compile(r"(?<![^.])\d+(?![^. ])")
"""A part of a layer's name that is its place in a list."""


class LayerShare(NamedTuple):
    """What a layer adds to a figure by itself, without its children."""

    layer: str | None
    """``None`` for the code outside all layers."""
    label: str
    baseline: int
    now: int

    @property
    def change(self) -> int:
        return self.now - self.baseline


class LayerEdits(NamedTuple):
    """How the model's layers differ from the baseline's."""

    added: list[str]
    removed: list[str]
    changed: dict[str, str]
    """For each layer, how."""

    def sentences(self) -> dict[str, list[str]]:
        """By verb."""
        verbs = {"added": self.added, "removed": self.removed, "changed": self.changed.values()}
        return {verb: [f"layer {verb}: {one}" for one in layers] for verb, layers in verbs.items()}


def layer_shares(figure: str, baseline: Entry | None, now: Entry) -> list[LayerShare]:
    """The shares that differ, most grown first. With no baseline, all of them, largest first."""
    models = other_models(baseline, now)
    before, after = _own_amounts(figure, baseline, models), _own_amounts(figure, now, models)
    rows = {**(baseline.layers if baseline else {}), **now.layers}
    parents = {parent_of(name, models) for name in rows}
    shares = []
    for name in [*rows, None]:
        if before[name] != after[name]:
            label = "outside any layer"
            if name is not None:
                label = layer_label(name, rows[name].class_name) + " itself" * (name in parents)
            shares.append(LayerShare(name, label, before[name], after[name]))
    return sorted(shares, key=lambda share: -share.change)


def folded(shares: Sequence[LayerShare]) -> list[LayerShare]:
    """Sums repeated layers into one share, such as ``layers.0-31.mlp``. Most grown first."""
    alike: dict[tuple[str, ...], list[LayerShare]] = defaultdict(list)
    for share in shares:
        alike[tuple(_INDEX.split(share.label))].append(share)
    return sorted(map(_sum_of, alike.values()), key=lambda share: -share.change)


def _sum_of(alike: Sequence[LayerShare]) -> LayerShare:
    indices = zip(*(map(int, _INDEX.findall(share.label)) for share in alike), strict=True)
    ranges = [_range_of(set(one)) for one in indices]

    def with_ranges(name: str) -> str:
        remaining = iter(ranges)
        return _INDEX.sub(lambda _: next(remaining), name)

    layer, label, _, _ = alike[0]
    baseline, now = sum(one.baseline for one in alike), sum(one.now for one in alike)
    return LayerShare(layer and with_ranges(layer), with_ranges(label), baseline, now)


def _range_of(indices: set[int]) -> str:
    first, last = min(indices), max(indices)
    if first == last:
        return str(first)
    return f"{first}-{last}" if len(indices) == last - first + 1 else "*"


def _own_amounts(figure: str, entry: Entry | None, models: Collection[str]) -> Counter[str | None]:
    own: Counter[str | None] = Counter()
    if entry is not None:
        own[None] = entry.figures.get(figure, 0)
        for name, row in entry.layers.items():
            amount = row.amounts.get(figure, 0)
            own[name] += amount
            own[parent_of(name, models)] -= amount
    # Children that share a tensor add up to more than their parent holds.
    return +own


def edits_between(baseline: Entry, now: Entry) -> LayerEdits:
    changed = {}
    for name, row in now.layers.items():
        if (old := baseline.layers.get(name)) and (differences := _differences(old, row)):
            changed[name] = f"{layer_label(name, row.class_name)}: {', '.join(differences)}"
    return LayerEdits(_only_in(now, baseline), _only_in(baseline, now), changed)


def _differences(old: LayerEntry, new: LayerEntry) -> list[str]:
    if old.class_name != new.class_name:
        return [f"was {old.class_name}"]
    before, after = ({**row.settings, "calls": row.amounts.get("calls", 0)} for row in (old, new))
    return [
        f"{key} {before.get(key, 'none')} -> {after.get(key, 'none')}"
        for key in sorted(before | after)
        if before.get(key) != after.get(key)
    ]


def _only_in(entry: Entry, other: Entry) -> list[str]:
    """Outermost only: a new block brings its children with it."""
    names, models = entry.layers.keys() - other.layers.keys(), other_models(entry)
    return [
        layer_label(name, row.class_name)
        for name, row in entry.layers.items()
        if name in names and parent_of(name, models) not in names
    ]


def sources_behind(
    sources: Sequence[Source], grown: Sequence[LayerShare], edited: Collection[str] = ()
) -> list[Source]:
    """The sources in the layers that grew, merged across layers, likeliest cause first."""
    growth = {share.layer: share.change for share in grown}
    suspects = [source for source in sources if source.layer in growth]
    suspects = suspects or [source for source in sources if source.layer in edited] or [*sources]
    # A baseline has no lines. But a source as large as its layer's growth is very likely new.
    explained: Counter[tuple[object, ...]] = Counter()
    for source in suspects:
        if abs(growth.get(source.layer, 0) - source.amount) * 100 <= source.amount:
            explained[source.operator, source.filename, source.lineno] += source.amount
    merged = across_layers(suspects)
    return sorted(merged, key=lambda s: -explained[s.operator, s.filename, s.lineno])
