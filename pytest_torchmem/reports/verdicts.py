"""The verdict on a whole program, as ``torchmem run`` prints it and as its reports have it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pytest_torchmem import notes
from pytest_torchmem.checks.comparison import Finding, Status
from pytest_torchmem.checks.results import BaselineChanges
from pytest_torchmem.gpus import GPUS
from pytest_torchmem.measurement import advice_lines
from pytest_torchmem.programs.launch import RunOutcome
from pytest_torchmem.programs.verdict import FirstOutOfMemory, Verdict
from pytest_torchmem.reports.breakdowns import Table, layer_table, line_table
from pytest_torchmem.reports.contents import Report, ReportRecord
from pytest_torchmem.text.tables import note_lines, printable, short_path, shorten, table, wrap
from pytest_torchmem.text.units import BYTES

_ROWS, _WIDTH, _PATHS = 6, 96, 3
_KINDS = {
    "tracked": "other tensors",
    "workspace": "kernels' workspace",
    "fragmentation": "gaps in the allocator's segments",
}
# These are about FLOPs, which only reports show, or are in the verdict's own words.
_NOT_PRINTED = (notes.UNCOUNTED_FLOPS, notes.INDUCTOR, notes.COLD_COMPILE, notes.VIRTUAL_GPU)


def headline(verdict: Verdict) -> str:
    """Without the program's name, which goes before it."""
    margin = verdict.available - verdict.needed
    if verdict.fits:
        return f"fits {verdict.gpu}, with {BYTES.format(margin)} to spare"
    if margin >= 0:
        return f"does not fit {verdict.gpu}: torch refused it memory"
    at_least = "" if verdict.was_followed else "at least "
    return f"does not fit {verdict.gpu}: it needs {at_least}{BYTES.format(-margin)} more"


def describe_run(program: str, outcome: RunOutcome) -> list[str]:
    """The first line is the verdict, or says why there is none."""
    name, verdict = printable(program), outcome.verdict
    if verdict is None:
        first = f"no verdict: {name} {outcome.failure}."
        ran_out = outcome.seen and outcome.seen.out_of_memory
        paragraphs = [_ran_out_lines(ran_out, "before that, it ran out") if ran_out else []]
    else:
        first, paragraphs = f"{name} {headline(verdict)}.", _paragraphs(verdict)
    lines = [first]
    for index, paragraph in enumerate(filter(None, [*paragraphs, _withheld(outcome.withheld)])):
        lines += [""] * bool(index) + [f"  {line}" for line in paragraph]
    return lines


def verdict_notes(verdict: Verdict) -> list[str]:
    hidden = {note.code for note in _NOT_PRINTED}
    return note_lines(note for note in verdict.details.notes if note.code not in hidden)


def _paragraphs(verdict: Verdict) -> list[list[str]]:
    needed, available = BYTES.format_pair(verdict.needed, verdict.available)
    at_least = "" if verdict.was_followed else "at least "
    sizes = (
        f"It needs {at_least}{needed}, and {available} is usable, as predicted on a virtual GPU."
    )
    paragraphs = [[sizes, *how_far(verdict)]]
    if verdict.out_of_memory:
        paragraphs.append(_ran_out_lines(verdict.out_of_memory, "it first ran out"))
    kinds = [(_KINDS.get(kind, kind), BYTES.format(n)) for kind, n in verdict.kinds.items() if n]
    where = "" if verdict.device == "cuda:0" else f" on {verdict.device}"
    if kinds:
        paragraphs.append(table(kinds, "<>", [f"the peak{where}, in {verdict.fullest_step}", ""]))
    if largest := verdict.details.largest.get("peak"):
        if any(share.layer is not None for share in largest.layers):
            layers = layer_table("peak", largest, _ROWS, compared=False)
            paragraphs.append(_table_lines(layers, ["by layer", ""]))
        paragraphs.append(["by line", *_table_lines(line_table("peak", largest, _ROWS), [])])
    closing = wrap(_smallest(verdict), _WIDTH)
    if (sent := verdict.details.figures.get("communication")) is not None:
        closing.insert(0, f"communication: {BYTES.format(sent)} in the last step, from this rank.")
    return [
        *paragraphs,
        advice_lines(verdict.details.advice, _WIDTH),
        closing,
        verdict_notes(verdict),
    ]


def how_far(verdict: Verdict) -> list[str]:
    steps = f"{verdict.steps} optimizer step{'s' * (verdict.steps != 1)}"
    if verdict.was_stopped:
        return [
            f"It was stopped after {steps}: whatever comes later was not seen, such as evaluation",
            "or a longer batch. --steps=all runs it to its end.",
        ]
    if not verdict.was_followed:
        return ["torch raised OutOfMemoryError, so it could not be followed further."]
    return [f"It ran to its end{f', in {steps}' if verdict.steps else ''}."]


def _ran_out_lines(ran_out: FirstOutOfMemory, opening: str) -> list[str]:
    request, step = ran_out.request, f" in {ran_out.step}" if ran_out.step else ""
    asker = f", for {request.operator}" if "::" in request.operator else ""
    lines = [f"{opening}{step}, asking for {BYTES.format(request.amount)}{asker}"]
    if ran_out.layer:
        lines.append(f"  in {ran_out.layer}")
    if request.filename:
        place = f"{short_path(request.filename)}:{request.lineno}"
        lines.append(f"  at {place}  {shorten(request.text, _WIDTH)}")
    return list(map(printable, lines))


def _table_lines(cells: Table, headers: Sequence[str]) -> list[str]:
    rows = [[shorten(cell, 70) for cell in row] for row in cells.rows]
    return table(rows, cells.align, headers) + [f"and {cells.more} more"] * bool(cells.more)


def _smallest(verdict: Verdict) -> str:
    if not verdict.was_followed:
        return ""
    if (name := verdict.smallest_gpu) is None:
        return "No known GPU would do."
    text = f"The smallest known GPU that would do is {name}."
    if GPUS[name].capability != GPUS[verdict.gpu].capability:
        text += f" It may take other kernels: check with --gpu {name}."
    return text


def _withheld(paths: Sequence[str]) -> list[str]:
    if not paths:
        return []
    names = ", ".join(printable(short_path(path)) for path in paths[:_PATHS])
    more = f" and {len(paths) - _PATHS} more" if len(paths) > _PATHS else ""
    return [f"Its changes to {names}{more} were discarded."]


class ProgramReport(Report):
    """Each GPU's run is a measurement, with the GPU's usable memory as a budget on ``reserved``."""

    def __init__(self, program: str, outcomes: Sequence[tuple[str, RunOutcome]]) -> None:
        """Each of the ``outcomes`` has its GPU's name."""
        verdicts = [one.verdict for _, one in outcomes if one.verdict]
        errors = [describe_run(program, one)[0] for _, one in outcomes if not one.verdict]
        changes = BaselineChanges("", update=False, prune=False, strict=False, errors=errors)
        super().__init__([], changes, not errors and all(one.fits for one in verdicts), 0)
        self.records = [_record(program, one) for one in verdicts]
        self.records.sort(key=lambda record: record.status)
        headlines = [
            headline(one.verdict) if one.verdict else f"no verdict for {gpu}"
            for gpu, one in outcomes
        ]
        self.counts_text = self.headline = "; ".join(headlines)
        self.closing_lines = [
            line for _, one in outcomes for line in (*describe_run(program, one), "")
        ][:-1]
        self.runs = [_run_fields(gpu, one) for gpu, one in outcomes]

    @property
    def warning(self) -> str:
        return ""

    @property
    def advice(self) -> str:
        return ""


def _record(program: str, verdict: Verdict) -> ReportRecord:
    finding = Finding(Status.UNCOMPARED, "peak", None, verdict.details.figures["peak"])
    if not verdict.fits:
        finding = Finding(Status.OVER_BUDGET, "reserved", verdict.available, verdict.needed)
    details = verdict.details._replace(budgets={"reserved": verdict.available})
    return ReportRecord(program, "step", f"virtual:{verdict.gpu}", verdict.fits, [finding], details)


def _run_fields(gpu: str, outcome: RunOutcome) -> dict[str, Any]:
    """docs/reports.md explains these keys of the JSON report."""
    fields: dict[str, Any] = {"gpu": gpu, "fits": None, "failure": outcome.failure or None}
    if verdict := outcome.verdict:
        names = ("fits", "needed", "available", "smallest_gpu", "steps", "fullest_step", "kinds")
        fields |= {name: getattr(verdict, name) for name in names}
        fields |= {"stopped": verdict.was_stopped, "followed": verdict.was_followed}
        fields["out_of_memory"] = None
        if ran_out := verdict.out_of_memory:
            filename = ran_out.request.filename and short_path(ran_out.request.filename)
            place = {"filename": filename, "layer": ran_out.layer, "step": ran_out.step}
            fields["out_of_memory"] = asdict(ran_out.request) | place
    return fields
