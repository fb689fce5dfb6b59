"""Which layers, and which lines in them, are behind a figure or a change in it."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pytest_torchmem.baselines.entries import POSITION_SETTING, Entry, LayerEntry
from pytest_torchmem.baselines.layer_parents import other_models, parent_of
from pytest_torchmem.checks.renumbering import REMOVED, renumbered
from pytest_torchmem.measurement import Source, across_layers
from pytest_torchmem.text.layer_names import one_name_for, repeated
from pytest_torchmem.text.tables import layer_label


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
    baseline = baseline and renumbered(baseline, now)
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
    groups = repeated(shares, lambda share: share.label, lambda share: abs(share.change))
    return sorted(map(_sum_of, groups), key=lambda share: -share.change)


def _sum_of(alike: Sequence[LayerShare]) -> LayerShare:
    layer = alike[0].layer and one_name_for([one.layer or "" for one in alike])
    baseline, now = sum(one.baseline for one in alike), sum(one.now for one in alike)
    return LayerShare(layer, one_name_for([one.label for one in alike]), baseline, now)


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
    baseline, changed = renumbered(baseline, now), {}
    for name, row in now.layers.items():
        if (old := baseline.layers.get(name)) and (found := differences(old, row)):
            texts = (f"was {a}" if key == "class" else f"{key} {a} -> {b}" for key, a, b in found)
            changed[name] = f"{layer_label(name, row.class_name)}: {', '.join(texts)}"
    added, removed = (
        [own_label(name, entry) for name in only_in(entry, other)]
        for entry, other in ((now, baseline), (baseline, now))
    )
    return LayerEdits(added, removed, changed)


def own_label(name: str, entry: Entry) -> str:
    return layer_label(name.removesuffix(REMOVED), entry.layers[name].class_name)


def differences(old: LayerEntry, new: LayerEntry) -> list[tuple[str, str, str]]:
    """Each is ``class``, ``calls`` or a setting, with what it was and what it is."""
    if old.class_name != new.class_name:
        return [("class", old.class_name, new.class_name)]
    before, after = ({**row.settings, "calls": row.amounts.get("calls", 0)} for row in (old, new))
    return [
        (key, str(before.get(key, "none")), str(after.get(key, "none")))
        for key in sorted(before | after)
        if before.get(key) != after.get(key) and not POSITION_SETTING.fullmatch(key)
    ]


def only_in(entry: Entry, other: Entry) -> list[str]:
    """Outermost only: a new block brings its children with it."""
    names, models = entry.layers.keys() - other.layers.keys(), other_models(entry)
    return [name for name in entry.layers if name in names and parent_of(name, models) not in names]


def sources_behind(
    sources: Sequence[Source], grown: Sequence[LayerShare], edited: Collection[str] = ()
) -> list[Source]:
    """The sources in the layers that grew, merged across layers, likeliest cause first."""
    growth = {share.layer: share.change for share in grown}
    suspects = [source for source in sources if source.layer in growth]
    suspects = suspects or [source for source in sources if source.layer in edited] or [*sources]
    # With no lines to compare, a source as large as its layer's growth is very likely new.
    explained: Counter[tuple[object, ...]] = Counter()
    for source in suspects:
        if abs(growth.get(source.layer, 0) - source.amount) * 100 <= source.amount:
            explained[source.operator, source.filename, source.lineno] += source.amount
    merged = across_layers(suspects)
    return sorted(merged, key=lambda s: -explained[s.operator, s.filename, s.lineno])
