"""The JSON report. docs/reports.md describes it; within a version, keys are only ever added."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Any

from pytest_torchmem.baselines.entries import environment
from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.checks.report_details import ROWS_IN_JSON, Breakdown
from pytest_torchmem.reports.contents import Report, ReportRecord
from pytest_torchmem.text.tables import short_path

_VERSION = 1


def render(report: Report) -> str:
    counts = Counter(record.status for record in report.records)
    stale = sorted(set(report.changes.stale) - set(report.changes.deleted))
    document = {
        "torchmem_report": _VERSION,
        "environment": environment(),
        "passed": report.passed,
        "failed_tests": report.failed_tests,
        "errors": report.changes.errors,
        "counts": {status.name.lower(): counts[status] for status in Status},
        "measurements": list(map(_measurement, report.records)),
        "unmeasured": report.unmeasured,
        "stale": [
            {"file": file, "test": test, "name": name, "device": device}
            for file, (test, name, device), _ in stale
        ],
    }
    if against := report.against:
        document["against"] = {
            "revision": against.revision.name,
            "commit": against.revision.commit,
            "gone": [
                {"test": test, "name": key.measurement, "device": key.device, "figures": figures}
                for test, (_, key), figures in against.gone
            ],
            "notes": against.notes,
        }
    if report.runs:
        document["runs"] = report.runs
    return json.dumps(document, indent=1) + "\n"


def _measurement(record: ReportRecord) -> dict[str, Any]:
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
        "causes": details.causes,
        "advice": list(map(asdict, details.advice)),
        "degrees": {figure: curve.degree for figure, curve in details.curves.items()},
        "largest": {f: _breakdown(b, compared=False) for f, b in details.largest.items()},
        "changes": {f: _breakdown(b, compared=True) for f, b in details.changes.items()},
        "edits": details.edits,
        "more_edits": details.more_edits,
        "notes": details.notes,
        "note_codes": [note.code for note in details.notes],
        "variation": record.variation and record.variation._asdict(),
    } | _beside_revision(record)


def _beside_revision(record: ReportRecord) -> dict[str, Any]:
    if record.own_findings is None:
        return {}
    return {"accepted": record.accepted, "own_findings": list(map(_finding, record.own_findings))}


def _finding(finding: Finding) -> dict[str, Any]:
    status, figure, expected, now, tolerance, *_ = finding
    fields = {"status": status.name.lower(), "figure": figure, "expected": expected, "now": now}
    of_scaling = {key: getattr(finding, key) for key in ("at", "of_degree", "is_estimate")}
    return fields | {"tolerance": tolerance or None} | {k: v for k, v in of_scaling.items() if v}


def _breakdown(breakdown: Breakdown, *, compared: bool) -> dict[str, Any]:
    keys = ("layer", "baseline", "now") if compared else ("layer", "now")
    return {
        "layers": [{key: getattr(share, key) for key in keys} for share in breakdown.layers],
        "more_layers": breakdown.more_layers,
        "lines": [
            asdict(line) | {"filename": line.filename and short_path(line.filename)}
            for line in breakdown.lines[:ROWS_IN_JSON]
        ],
        "more_lines": breakdown.more_lines + len(breakdown.lines[ROWS_IN_JSON:]),
    }
