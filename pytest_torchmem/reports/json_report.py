"""The JSON report. docs/reports.md describes it; within a version, keys are only ever added."""

import json
from collections import Counter
from typing import Any

from pytest_torchmem.baselines.entries import environment
from pytest_torchmem.baselines.pruning import UnusedEntry
from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.checks.report_details import Breakdown, LineShare
from pytest_torchmem.reports.contents import Report, ReportItem
from pytest_torchmem.text.tables import short_path

_VERSION = 1


def render(report: Report) -> str:
    counts = Counter(record.status for record in report.records)
    deleted = set(report.changes.deleted)
    document = {
        "torchmem_report": _VERSION,
        "environment": environment(),
        "passed": report.passed,
        "failed_tests": report.failed_tests,
        "errors": report.changes.errors,
        "counts": {status.name.lower(): counts[status] for status in Status},
        "measurements": list(map(_measurement, report.records)),
        "unmeasured": report.unmeasured,
        "stale": [_stale(unused) for unused in report.changes.stale if unused not in deleted],
    }
    return json.dumps(document, indent=1) + "\n"


def _measurement(record: ReportItem) -> dict[str, Any]:
    details = record.details
    return {
        "test": record.test,
        "name": record.name,
        "device": record.device,
        "predicted": record.predicted,
        "passed": record.passed,
        "status": record.status.name.lower(),
        "figures": details.figures,
        "headroom": details.headroom,
        "baseline": details.baseline,
        "budgets": details.budgets,
        "findings": list(map(_finding, record.findings)),
        "largest": {f: _breakdown(b, compared=False) for f, b in details.largest.items()},
        "changes": {f: _breakdown(b, compared=True) for f, b in details.changes.items()},
        "edits": details.edits,
        "more_edits": details.more_edits,
        "notes": details.notes,
        "note_codes": [note.code for note in details.notes],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "status": finding.status.name.lower(),
        "figure": finding.figure,
        "expected": finding.expected,
        "now": finding.now,
        "tolerance": finding.tolerance or None,
    }


def _breakdown(breakdown: Breakdown, *, compared: bool) -> dict[str, Any]:
    return {
        "layers": [
            {
                "layer": part.layer,
                **({"baseline": part.baseline} if compared else {}),
                "now": part.now,
            }
            for part in breakdown.layers
        ],
        "more_layers": breakdown.more_layers,
        "lines": list(map(_line, breakdown.lines)),
        "more_lines": breakdown.more_lines,
    }


def _line(line: LineShare) -> dict[str, Any]:
    return {
        "amount": line.amount,
        "count": line.times,
        "operator": line.operator,
        "filename": line.filename and short_path(line.filename),
        "lineno": line.lineno,
        "text": line.text,
    }


def _stale(unused: UnusedEntry) -> dict[str, str]:
    test, name, device = unused.key
    return {"file": unused.file, "test": test, "name": name, "device": device}
