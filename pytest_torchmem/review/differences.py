"""How two snapshots of the baselines differ, and why."""

from collections.abc import Iterator
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry
from pytest_torchmem.baselines.merging import is_same
from pytest_torchmem.baselines.revisions import REVISION_KEY, corrections_since, revision_in
from pytest_torchmem.checks.blame import LayerShare, folded, layer_shares
from pytest_torchmem.checks.causes import causes_of, leading_figure
from pytest_torchmem.checks.comparison import Finding, Status, compare, worst_first
from pytest_torchmem.checks.tolerances import Tolerance
from pytest_torchmem.figures import FLOP_PARTS, IN_BASELINES, unit_of
from pytest_torchmem.git.repository import Revision
from pytest_torchmem.review.moves import find_moves, only_in
from pytest_torchmem.review.snapshots import Place, Snapshot

_EXACT = [{"default": Tolerance(Fraction(0))}]
NEEDS_RECORDING = (
    "two merged branches changed it differently, so its test fails until --torchmem-update has "
    "recorded it again"
)


class ChangeKind(IntEnum):
    """What has happened to an entry, worst first."""

    CONFLICT = 0
    REGRESSED = 1
    LOST = 2
    REMOVED = 3
    CHANGED = 4
    """In something other than its figures and degrees."""
    IMPROVED = 5
    ADDED = 6
    MOVED = 7


class EntryChange(NamedTuple):
    """One entry that differs. ``old`` or ``new`` is ``None`` on the side that lacks it."""

    kind: ChangeKind
    place: Place
    test_id: str
    old: Entry | None
    new: Entry | None
    moved_from: tuple[Place, str] | None
    """With the test's id there."""
    findings: list[Finding]
    causes: list[str]
    remarks: list[str]
    """What else differs."""
    figure: str | None
    """The one that ``layers`` are of."""
    layers: list[LayerShare]
    """Folded, and the largest change first."""


class BaselineDiff(NamedTuple):
    """All that ``torchmem diff`` says."""

    old: Revision
    new: Revision | None
    """``None`` for the working tree."""
    changes: list[EntryChange]
    unchanged: int
    errors: list[str]
    """Of the files that could not be compared."""
    notes: list[str]


def changes_between(old: Snapshot, new: Snapshot) -> tuple[list[EntryChange], int]:
    """Worst first, and the count of entries that are the same."""
    moves, changes, unchanged = find_moves(old, new), [], 0
    for place in new.places():
        before = moves.get(place, place)
        if before not in old:
            if not old.hides(place.file):
                changes.append(_one_sided(place, new.test_id(place), None, new[place]))
        elif before == place and is_same(old[place], new[place]):
            unchanged += 1
        else:
            origin = (before, old.test_id(before)) if before != place else None
            changes.append(_change(place, new.test_id(place), old[before], new[place], origin))
    for place in set(only_in(old, new)) - set(moves.values()):
        changes.append(_one_sided(place, old.test_id(place), old[place], None))
    return sorted(changes, key=_order), unchanged


def _order(change: EntryChange) -> tuple[object, ...]:
    return change.kind, [one.order for one in change.findings[:1]], change.place


def _one_sided(place: Place, test_id: str, old: Entry | None, new: Entry | None) -> EntryChange:
    kind, status = (ChangeKind.ADDED, Status.NEW) if new else (ChangeKind.REMOVED, Status.LOST)
    before, after = (one.figures if one else {} for one in (old, new))
    findings = [
        Finding(status, figure, before.get(figure), after.get(figure))
        for figure in IN_BASELINES
        if before.get(figure) or after.get(figure) or figure == "peak"
    ]
    causes = [NEEDS_RECORDING] if new and new.conflict else []
    kind = ChangeKind.CONFLICT if causes else kind
    findings = worst_first(findings)
    return EntryChange(kind, place, test_id, old, new, None, findings, causes, [], None, [])


def _change(
    place: Place, test_id: str, old: Entry, new: Entry, origin: tuple[Place, str] | None
) -> EntryChange:
    # Someone has recorded each of these figures, so no tolerance and no range hides a change.
    found = compare(old._replace(ranges={}), new, _EXACT)
    findings = worst_first([one for one in found if one.status is not Status.UNCHANGED])
    worse = {one.figure for one in findings if one.status is Status.REGRESSED}
    moved = worse or {one.figure for one in findings if one.status is Status.IMPROVED}
    why, figure = causes_of(old, new, moved), leading_figure(old, new, moved)
    layers = folded(layer_shares(figure, old, new)) if figure else []
    layers.sort(key=lambda share: -abs(share.change))
    loosened = list(_allowances(old, new))
    remarks = [*loosened, *why.others, *_environments(old, new, place.key.device, moved)]
    if new.conflict:
        kind = ChangeKind.CONFLICT
    elif findings and findings[0].status.is_bad:
        kind = ChangeKind.REGRESSED if worse else ChangeKind.LOST
    elif moved:
        kind = ChangeKind.IMPROVED
    else:
        kind = ChangeKind.MOVED if is_same(old, new) else ChangeKind.CHANGED
    if kind is ChangeKind.CHANGED and not (findings or why.main or remarks):
        remarks = ["its figures are the same, but come from other layers or lines"]
    causes = [NEEDS_RECORDING] * new.conflict + why.main
    return EntryChange(
        kind, place, test_id, old, new, origin, findings, causes, remarks, figure, layers
    )


def _allowances(old: Entry, new: Entry) -> Iterator[str]:
    """Changes in what the entry lets pass."""
    for figure in IN_BASELINES:
        is_told = figure in FLOP_PARTS and old.ranges.get("flops") != new.ranges.get("flops")
        if old.ranges.get(figure) != new.ranges.get(figure) and not is_told:
            yield f"range of {figure}: {_range(old, figure)} -> {_range(new, figure)}"
    if old.first_call != new.first_call:
        yield f"allowed for a first call: {_first_call(old)} -> {_first_call(new)}"
    if old.runs != new.runs:
        yield f"recorded over runs: {old.runs} -> {new.runs}"
    if old.automatic != new.automatic:
        yield f"{'now' if new.automatic else 'no longer'} checked only under --torchmem-all"
    if old.conflict and not new.conflict:
        yield "recorded again after a merge"


def _range(entry: Entry, figure: str) -> str:
    ends = entry.ranges.get(figure)
    return " to ".join(unit_of(figure).format_pair(*ends)) if ends else "none"


def _first_call(entry: Entry) -> str:
    extra = entry.first_call.extra if entry.first_call else {}
    return ", ".join(f"{unit_of(f).format(n)} of {f}" for f, n in extra.items()) or "nothing"


def _environments(old: Entry, new: Entry, device: str, moved: set[str]) -> Iterator[str]:
    for key in sorted(old.environment.keys() & new.environment.keys() - {REVISION_KEY}):
        if old.environment[key] != new.environment[key]:
            yield f"recorded with another {key}: {old.environment[key]} -> {new.environment[key]}"
    before, after = revision_in(old.environment), revision_in(new.environment)
    if before < after and (texts := corrections_since(before, device, new.figures, moved)):
        yield f"recorded by a newer release of torchmem, in which {'; '.join(texts)}"
