"""What the session learns of a test. It is small, since under xdist it crosses processes."""

from typing import NamedTuple

from pytest_torchmem.baselines.entries import Entry, EntryKey
from pytest_torchmem.baselines.pruning import UnusedEntry
from pytest_torchmem.checks.blame import LayerShare, layer_shares
from pytest_torchmem.checks.comparison import Comparison, Finding, Status
from pytest_torchmem.checks.report_details import ReportDetails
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
    notes: list[Note]
    update: Entry | None
    """To be saved, if the test passes."""
    details: ReportDetails | None = None
    """Only if a report was asked for."""


class ItemResult(NamedTuple):
    """The results of one test."""

    file: str
    test_file: str | None
    test: str
    measurements: list[MeasurementResult]
    unused_entries: list[UnusedEntry]
    """They count only if the test passes."""
    unmeasured: str
    """Why ``--torchmem-all`` could not measure the test, if it could not."""

    @property
    def test_id(self) -> str:
        return f"{self.test_file or self.file.removesuffix('.json')}::{self.test}"


def result_of(
    comparison: Comparison, file: str, key: EntryKey, details: ReportDetails | None, *, save: bool
) -> MeasurementResult:
    first, entry = comparison.findings[0], comparison.entry
    shares: list[LayerShare] = []
    if first.figure in PER_LAYER and first.now is not None:
        shares = layer_shares(first.figure, comparison.baseline, entry)
        if first.status in (Status.REGRESSED, Status.IMPROVED):
            shares.sort(key=lambda share: -abs(share.change))
        else:
            moved = {share.layer: share for share in shares}
            largest = layer_shares(first.figure, None, entry)
            shares = [moved.get(one.layer, one._replace(baseline=one.now)) for one in largest]
    notes, update = list(comparison.measurement.notes), entry if save else None
    return MeasurementResult(
        file, key, comparison.findings, shares[:_LAYERS_KEPT], notes, update, details
    )
