"""Says how the setup of a step differs from its baseline's: inputs, modes, optimizer, kernels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from pytest_torchmem.events import OutermostCall
from pytest_torchmem.text.layer_names import one_name_for, repeated
from pytest_torchmem.text.tables import listed

CHECKPOINTING = "checkpointing"
_TENSOR = re.compile(r"(\w+)\[([\d, ]*)\]")
_INPUT, _TRACKED, _IN_LAYER = "input ", "tracked tensor ", "gradient mode in "
_COUNTS = ("backward passes", "optimizer steps")
# An earlier one can bring about a later one: eval() has no dropout, and so another kernel.
_ORDER = ("gradient mode", CHECKPOINTING, "autocast", "optimizer", "mode", "kernel", *_COUNTS)


class SetupChange(NamedTuple):
    key: str
    text: str
    sign: int = 0
    """1 if it can only raise figures, -1 if it can only lower them."""


def setup_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[SetupChange]:
    """The likeliest cause first."""
    differing = [key for key in {**after, **before} if before.get(key) != after.get(key)]
    inputs = [key for key in differing if key.startswith(_INPUT)]
    tracked = [key for key in differing if key.startswith(_TRACKED)]
    in_layers = [key for key in differing if key.startswith(_IN_LAYER)]
    others = [key for key in differing if key not in (*inputs, *tracked, *in_layers)]
    changes = list(_input_changes(inputs, before, after) or _input_changes(tracked, before, after))
    # With checkpointing on, the layers' modes are not kept.
    if CHECKPOINTING not in others:
        changes += _layer_modes(in_layers, before, after)
    for key in sorted(others, key=_rank):
        # An optimizer that is new or gone says all that the number of its steps would.
        if not (key == "optimizer steps" and ("optimizer" in before) != ("optimizer" in after)):
            changes.append(_change_in(key, before.get(key), after.get(key)))
    return changes


def _kind_of(key: str) -> str:
    return "kernel" if key.endswith(" kernel") else key.partition(" of ")[0]


def _rank(key: str) -> int:
    return _ORDER.index(kind) if (kind := _kind_of(key)) in _ORDER else len(_ORDER)


def _change_in(key: str, old: str | None, new: str | None) -> SetupChange:
    kind = _kind_of(key)
    if key == CHECKPOINTING:
        return SetupChange(key, f"gradient checkpointing was switched {'on' if new else 'off'}")
    if key in _COUNTS:
        return SetupChange(key, f"the number of {key} changed: {old or 0} -> {new or 0}")
    absent = OutermostCall.usual(kind) or ("unfused or none" if kind == "kernel" else "none")
    subject = key if kind in ("autocast", "gradient mode") else f"the {key}"
    if key == "mode":
        subject = "the model's mode"
    return SetupChange(key, f"{subject} changed: {old or absent} -> {new or absent}")


def _layer_modes(
    keys: Sequence[str], before: Mapping[str, str], after: Mapping[str, str]
) -> Iterator[SetupChange]:
    for group in repeated(keys, lambda key: key.removeprefix(_IN_LAYER)):
        name = one_name_for([key.removeprefix(_IN_LAYER) for key in group])
        old, new = (_mode_in(group[0], setup) for setup in (before, after))
        if old != new:
            yield SetupChange(group[0], f"gradient mode changed in {name}: {old} -> {new}")


def _mode_in(key: str, setup: Mapping[str, str]) -> str:
    return setup.get(key) or setup.get("gradient mode", "on")


def _input_changes(
    keys: Sequence[str], before: Mapping[str, str], after: Mapping[str, str]
) -> list[SetupChange]:
    """Inputs change together, so the one that has changed most stands for all."""
    pairs = {key: (before[key], after[key]) for key in keys if key in before and key in after}
    added = [key for key in keys if key not in before]
    gone = [before[key] for key in keys if key not in after]
    # An argument may have been renamed, and perhaps changed too.
    for key in list(added):
        if after[key] in gone:
            gone.remove(after[key])
            added.remove(key)
    if len(added) == len(gone):
        pairs |= {key: (old, after[key]) for key, old in zip(added, gone, strict=True)}
        added = []
    changes = []
    if pairs:
        # A second model's inputs are often the first one's outputs.
        key = max(pairs, key=lambda key: (" of " not in key, _rank_of_input(key, *pairs[key])))
        old, new = pairs[key]
        verb, sign = _how(old, new)
        subject = "the input" if key.startswith(_INPUT) else "a tensor given to measure"
        name = f"{_name_in(key)} " if key.startswith(_INPUT) else ""
        text = f"{subject} {verb}: {name}{old} -> {new}"
        if others := [_name_in(other) for other in pairs if other != key]:
            text += f" (and so did {listed(others, 2)})"
        changes.append(SetupChange(key, text, sign))
    if added and added[0].startswith(_INPUT):
        names = listed([f"{_name_in(key)} {after[key]}" for key in added], 2)
        changes.append(SetupChange(added[0], f"the model has a new input: {names}"))
    return changes


def _rank_of_input(key: str, old: str, new: str) -> tuple[bool, int]:
    is_aside = any(word in key for word in ("mask", "label", "target", "position"))
    return not is_aside, abs(_elements(new) - _elements(old))


def _name_in(key: str) -> str:
    return key.removeprefix(_INPUT).removeprefix("tracked ")


def _how(old: str, new: str) -> tuple[str, int]:
    if old.partition("[")[0] != new.partition("[")[0]:
        return "changed its dtype", 0
    if _elements(new) == _elements(old):
        return "changed its shape", 0
    # A smaller batch of longer sequences may well take more.
    sizes = list(zip(_shape(old), _shape(new), strict=False))
    if _elements(new) > _elements(old):
        return "grew", int(all(now >= then for then, now in sizes))
    return "shrank", -int(all(now <= then for then, now in sizes))


def _shape(description: str) -> list[int]:
    found = _TENSOR.fullmatch(description)
    return [int(size[:30]) for size in re.findall(r"\d+", found[2])] if found else []


def _elements(description: str) -> int:
    return prod(_shape(description))
