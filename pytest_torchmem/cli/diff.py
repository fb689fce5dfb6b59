"""``torchmem diff``."""

from collections.abc import Sequence

import click

from pytest_torchmem.cli.baseline_dir import NAME_IT, locate
from pytest_torchmem.cli.output import NO_VERDICT, print_result, say
from pytest_torchmem.git.repository import Repository, Revision
from pytest_torchmem.reports.review import diff_report
from pytest_torchmem.review.differences import BaselineDiff, changes_between
from pytest_torchmem.review.snapshots import Snapshot, SnapshotReader, reading, working_tree
from pytest_torchmem.text.tables import printable

_RENDERERS = {
    "text": diff_report.as_text,
    "md": diff_report.as_markdown,
    "json": diff_report.as_json,
}


def show_diff(names: Sequence[str], named_dir: str | None, form: str, *, exit_code: bool) -> int:
    root, directory = locate(named_dir)
    notes: list[str] = []
    with reading(root, directory) as reader:
        old, new = _revisions(reader.repository, names)
        before, after = (_snapshot(reader, one, notes) for one in (old, new))
    sides = {str(old): (before, after), str(new or "the working tree"): (after, before)}
    errors = [
        f"cannot read {file} in {name}: {reason}"
        for name, (side, other) in sides.items()
        for file, reason in side.problems(other).items()
    ]
    # Otherwise a wrong directory would look like no change.
    if not (before or after):
        raise click.UsageError(f"{directory} has no baselines in {' or '.join(sides)}. {NAME_IT}")
    changes, unchanged = changes_between(before, after)
    conflicts = {place for place in after.places() if after[place].conflict}
    for place in sorted(conflicts - {change.place for change in changes}):
        label = diff_report.entry_label(after.test_id(place), place)
        notes.append(f"{label} is in conflict on both sides, and needs --torchmem-update")
    diff = BaselineDiff(old, new, changes, unchanged, errors, notes)
    print_result(_RENDERERS[form](diff))
    for error in errors:
        say(f"error: {printable(error)}")
    return NO_VERDICT if errors else int(exit_code and bool(diff.changes))


def _revisions(repository: Repository, names: Sequence[str]) -> tuple[Revision, Revision | None]:
    if len(names) > 2:
        raise click.UsageError("diff takes two revisions at most.")
    if len(names) == 2:
        return repository.resolve(names[0]), repository.resolve(names[1])
    name = names[0] if names else "HEAD"
    dots = "..." if "..." in name else ".."
    if dots not in name:
        return repository.resolve(name), None
    old, new = (repository.resolve(part.strip() or "HEAD") for part in name.split(dots, 1))
    return repository.merge_base(old, new) if dots == "..." else old, new


def _snapshot(reader: SnapshotReader, revision: Revision | None, notes: list[str]) -> Snapshot:
    if revision is None:
        return working_tree(reader.directory)
    snapshot, folder = reader.find(revision.commit)
    if folder != reader.folder:
        notes.append(f"{revision} has its baselines in {folder}")
    return snapshot
