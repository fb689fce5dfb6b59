"""Merges two branches' versions of a baseline file, entry by entry."""

from pytest_torchmem.baselines.entries import POSITION_SETTING, Entry, EntryKey, LayerEntry
from pytest_torchmem.baselines.file_format import BaselineFile


def merge_files(base: BaselineFile, ours: BaselineFile, theirs: BaselineFile) -> BaselineFile:
    entries = {}
    for key in {**ours.entries, **theirs.entries}:
        if entry := _merged(*(side.entries.get(key) for side in (base, ours, theirs))):
            entries[key] = entry
    test_file = theirs.test_file if ours.test_file in (base.test_file, None) else ours.test_file
    return BaselineFile(entries, test_file or ours.test_file)


def _merged(base: Entry | None, ours: Entry | None, theirs: Entry | None) -> Entry | None:
    if ours and theirs and is_same(ours, theirs):
        return theirs if ours.lines is None else ours
    if is_same(base, ours):
        return theirs
    if is_same(base, theirs):
        return ours
    # Neither side's figures are those of the merged code. But an update keeps what it can of how
    # an entry varies, so the one that knows more of that stays.
    return max(filter(None, (ours, theirs)), key=lambda one: one.runs)._replace(conflict=True)


def conflicts_in(contents: BaselineFile) -> list[EntryKey]:
    return sorted(key for key, entry in contents.entries.items() if entry.conflict)


def is_same(first: Entry | None, second: Entry | None) -> bool:
    """Whether they are equal in all that the older one's format has."""
    if first is second or first == second:
        return True
    if first is None or second is None or (first.lines is None) == (second.lines is None):
        return False
    return _in_older_format(first, second) == _in_older_format(second, first)


def _in_older_format(entry: Entry, other: Entry) -> Entry:
    layers = {
        name: LayerEntry(
            row.class_name,
            {k: v for k, v in row.settings.items() if not POSITION_SETTING.fullmatch(k)},
            {k: n for k, n in row.amounts.items() if n},
        )
        for name, row in entry.layers.items()
    }
    known = {k: v for k, v in entry.environment.items() if k in other.environment}
    return entry._replace(layers=layers, environment=known, setup={}, lines=None)
