"""``torchmem run``."""

from collections.abc import Sequence
from pathlib import Path

import click

from pytest_torchmem.cli.arguments import Program
from pytest_torchmem.cli.output import DOES_NOT_FIT, FITS, NO_VERDICT, say
from pytest_torchmem.programs.launch import RunOutcome, run_program
from pytest_torchmem.programs.run_folder import RunRequest
from pytest_torchmem.reports.files import cannot_write, shown, write_report
from pytest_torchmem.reports.verdicts import ProgramReport, describe_run
from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings


def run_on_each(
    gpus: Sequence[VirtualGpuSettings],
    program: Program,
    request: RunRequest,
    reports: Sequence[Path],
) -> int:
    """Returns the worst exit status."""
    outcomes: list[tuple[str, RunOutcome]] = []
    for settings in gpus:
        outcome = run_program(settings, program.for_python(), request)
        outcomes.append((settings.gpu.name, outcome))
        say_outcome(program.name, outcome)
        if outcome.was_interrupted:
            break
    if len(outcomes) > 1:
        click.echo(err=True)
        for _, outcome in outcomes:
            say(describe_run(program.name, outcome)[0], status=status_of(outcome))
    status = max(status_of(outcome) for _, outcome in outcomes)
    for path in reports:
        try:
            write_report(path, ProgramReport(program.name, outcomes))
        except OSError as error:
            say(f"error: --report: {cannot_write(path, error)}")
            status = NO_VERDICT
        else:
            say(f"wrote a report to {shown(path)}")
    return status


def say_outcome(program: str, outcome: RunOutcome) -> None:
    first, *rest = describe_run(program, outcome)
    click.echo(err=True)  # The program may have left a progress bar on its last line.
    say(first, rest, status_of(outcome))


def status_of(outcome: RunOutcome) -> int:
    if outcome.verdict is None:
        return NO_VERDICT
    return FITS if outcome.verdict.fits else DOES_NOT_FIT
