"""Which of an entry's layers is inside which. An entry knows them only by name."""

from collections.abc import Collection

from pytest_torchmem.baselines.entries import Entry


def parent_of(name: str, models: Collection[str]) -> str | None:
    return None if not name or name in models else name.rpartition(".")[0]


def other_models(*entries: Entry | None) -> set[str]:
    """A second model is named after its class, as in Teacher or Teacher-2. So may a child be."""
    named = [
        (entry, name)
        for entry in filter(None, entries)
        for name, row in entry.layers.items()
        if "." not in name and name.partition("-")[0] == row.class_name
    ]
    return {name for _, name in named} - {name for one, name in named if _is_child(one, name)}


def _is_child(entry: Entry, name: str) -> bool:
    """The first model's amounts include those of its children, and of no other model."""
    if "" not in entry.layers:
        return False
    model, own = entry.layers[""].amounts, entry.layers[name].amounts
    figures = [figure for figure in entry.figures if own.get(figure, 0) > 0]
    if any(own[figure] > model.get(figure, 0) for figure in figures):
        return False
    top = [row.amounts for other, row in entry.layers.items() if other and "." not in other]
    return any(
        own[figure] > entry.figures[figure] - model[figure]
        or model[figure] == sum(amounts.get(figure, 0) for amounts in top)
        for figure in figures
    )
