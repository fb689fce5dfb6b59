"""What, besides the user's code, differs between a baseline and the run that is compared to it."""

from collections.abc import Collection, Iterator

from pytest_torchmem.baselines.entries import Entry, environment
from pytest_torchmem.baselines.revisions import (
    REVISION,
    REVISION_KEY,
    corrections_since,
    revision_in,
)
from pytest_torchmem.notes import OLDER_RELEASE, OTHER_ENVIRONMENT, Note

_UNKNOWN = "unknown"
_WITHOUT_EFFECT = "a run whose kernels do not depend on it"


def environment_notes(
    baseline: Entry, now: Entry, device: str, moved: Collection[str]
) -> Iterator[Note]:
    """Only another torch or platform is noted if no figure has ``moved``."""
    revision = revision_in(baseline.environment)
    if corrections := corrections_since(revision, device, now.figures, moved):
        yield OLDER_RELEASE.format(corrections="; ".join(corrections))
    if moved and revision > REVISION:
        yield OTHER_ENVIRONMENT.format(key=REVISION_KEY, before=revision, now=REVISION)
    for key in sorted({*baseline.environment, *now.environment} - {REVISION_KEY}):
        if key in environment():
            before, after = baseline.environment.get(key), now.environment.get(key)
            differs = bool(before and after and before != after)
        else:
            before = baseline.environment.get(key, _UNKNOWN)
            after = now.environment.get(key, _WITHOUT_EFFECT)
            differs = bool(moved) and before != after
        if differs:
            yield OTHER_ENVIRONMENT.format(key=key, before=before, now=after)
