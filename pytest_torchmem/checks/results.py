"""The results of a run. Those of a test are small, since under xdist they cross processes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.pruning import UnusedEntry
from pytest_torchmem.checks.blame import LayerShare, layer_shares
from pytest_torchmem.checks.comparison import Comparison, Finding, Status, moved_figures
from pytest_torchmem.checks.report_details import ReportDetails
from pytest_torchmem.checks.variation import Variation
from pytest_torchmem.figures import PER_LAYER
from pytest_torchmem.notes import Note

_LAYERS_KEPT = 5


class MeasurementResult(NamedTuple):
    """How one measurement compared with its budgets and its baseline."""

    file: str
    key: EntryKey
    findings: list[Finding]
    layers: list[LayerShare]
    """Those that matter most to the first finding."""
    notes: tuple[Note, ...]
    update: Entry | None
    """To be saved, if the test passes."""
    details: ReportDetails | None = None
    """Only if a report was asked for."""
    variation: Variation | None = None
    """Only if its runs under ``--torchmem-repeat`` differed."""
    made_first_call: bool = False


@dataclass
class ItemResult:
    """The results of one test."""

    file: str
    test_file: str | None
    test: str
    measurements: list[MeasurementResult] = field(default_factory=list)
    unused_entries: list[UnusedEntry] = field(default_factory=list)
    """They count only if the test is ``complete``."""
    unmeasured: str = ""
    """Why ``--torchmem-all`` could not measure the test, if it could not."""
    passed: bool = False
    complete: bool = False
    """It passed with no subtest skipped. The session sets both, once the test has ended."""

    @property
    def test_id(self) -> str:
        return f"{self.test_file or self.file.removesuffix('.json')}::{self.test}"


@dataclass
class BaselineChanges:
    """What the run was asked to do with the baselines, and what it wrote, deleted and kept."""

    directory: str
    update: bool
    prune: bool
    strict: bool
    written: int = 0
    not_saved: int = 0
    stale: list[UnusedEntry] = field(default_factory=list)
    deleted: list[UnusedEntry] = field(default_factory=list)
    kept: list[UnusedEntry] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Each of them fails the run."""


def result_of(
    comparison: Comparison,
    file: str,
    key: EntryKey,
    details: ReportDetails | None,
    update: Entry | None = None,
    variation: Variation | None = None,
) -> MeasurementResult:
    first, entry = comparison.findings[0], comparison.entry
    shares: list[LayerShare] = []
    # Layers' amounts at the measured size explain neither a degree nor a prediction.
    is_measured = first.now is not None and first.at is None and not first.of_degree
    if first.figure in PER_LAYER and is_measured:
        shares = layer_shares(first.figure, comparison.baseline, entry)
        if first.status in (Status.REGRESSED, Status.IMPROVED):
            shares.sort(key=lambda share: -abs(share.change))
        else:
            moved = {share.layer: share for share in shares}
            largest = layer_shares(first.figure, None, entry)
            shares = [moved.get(one.layer, one._replace(baseline=one.now)) for one in largest]
    # An improvement or an update has no failure to say what else than the code may be its cause.
    notes = comparison.notes if moved_figures(comparison.findings) else comparison.measurement.notes
    findings, shares = comparison.findings, shares[:_LAYERS_KEPT]
    return MeasurementResult(
        file, key, findings, shares, notes, update, details, variation, comparison.made_first_call
    )
