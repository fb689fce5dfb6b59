"""``torchmem fit``."""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import IO

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from pytest_torchmem.cli.arguments import Program
from pytest_torchmem.cli.output import DOES_NOT_FIT, FITS, NO_VERDICT, say
from pytest_torchmem.cli.run import say_outcome
from pytest_torchmem.programs.launch import RunOutcome, run_program
from pytest_torchmem.programs.run_folder import RunRequest
from pytest_torchmem.programs.search import Search, SearchEnd
from pytest_torchmem.reports.verdicts import headline, how_far, verdict_notes
from pytest_torchmem.text.tables import printable
from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings


def find_largest(settings: VirtualGpuSettings, program: Program, request: RunRequest) -> int:
    """Returns the exit status."""
    with ExitStack() as temporary:
        traces = temporary.enter_context(tempfile.TemporaryDirectory(prefix="torchmem-"))
        runs, search = (
            _Runs(settings, program, replace(request, traces=traces), temporary),
            Search(),
        )
        while isinstance(number := search.next(), int):
            outcome = runs.run(number)
            if outcome.was_interrupted:
                return runs.show_failure(number, search)
            # A real GPU would have stopped the program before its own failure.
            if outcome.seen and not (outcome.failure and outcome.seen.fits):
                search.verdicts[number] = outcome.seen
            else:
                search.failed.append(number)
        if number is SearchEnd.PROGRAM_FAILED:
            return runs.show_failure(search.failing or 1, search)
        return runs.conclude(number, search)


class _Runs:
    """Runs the program with one number after another, and keeps what it printed."""

    def __init__(
        self,
        settings: VirtualGpuSettings,
        program: Program,
        request: RunRequest,
        temporary: ExitStack,
    ) -> None:
        self._settings, self._program, self._request = settings, program, request
        self._temporary = temporary
        self._done: dict[int, tuple[RunOutcome, IO[bytes]]] = {}

    def run(self, number: int) -> RunOutcome:
        program, count = self._program.with_number(number), len(self._done) + 1
        output = self._temporary.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        console = Console(stderr=True)
        with Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as progress:
            progress.add_task(f"run {count}: trying {number}")
            request = replace(self._request, number=number)
            outcome = run_program(self._settings, program.for_python(), request, output)
        self._done[number] = outcome, output
        result = headline(outcome.verdict) if outcome.verdict else f"the program {outcome.failure}"
        say(f"run {count}, with {number}: {result}")
        return outcome

    def show_failure(self, number: int, search: Search) -> int:
        outcome, output = self._done[number]
        output.seek(0)
        sys.stderr.flush()
        shutil.copyfileobj(output, sys.stderr.buffer)
        sys.stderr.buffer.flush()
        say_outcome(str(self._program.with_number(number)), outcome)
        if search.fitting:
            click.echo(f"  {search.fitting} was seen to fit, but may not be the largest.", err=True)
        return NO_VERDICT

    def conclude(self, end: SearchEnd, search: Search) -> int:
        gpu, fitting, too_large = self._settings.gpu.name, search.fitting, search.too_large or 0
        if end is SearchEnd.NOTHING_FITS:
            say(f"even {too_large} does not fit {gpu}.", status=DOES_NOT_FIT)
            say_outcome(str(self._program.with_number(too_large)), self._done[too_large][0])
            return DOES_NOT_FIT
        verdict = search.verdicts[fitting]
        if end is SearchEnd.NO_GROWTH:
            advice = "Is {} where the program reads its batch size?"
            if search.flat_from > min(search.verdicts):
                advice = "Is the data set smaller than that?"
            span = f"from {search.flat_from} to {fitting}, which all fit {gpu}"
            say(f"memory does not grow with the number {span}. {advice}", status=NO_VERDICT)
            return NO_VERDICT
        lines = [printable(str(self._program.with_number(fitting))), *how_far(verdict)]
        lines += verdict_notes(verdict)
        first = f"{fitting} {headline(verdict)}, and {too_large} does not."
        say(first, [f"  {line}" for line in lines], FITS)
        click.echo(fitting)
        return FITS
