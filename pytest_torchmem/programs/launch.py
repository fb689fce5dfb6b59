"""Runs a program once, and collects its verdict."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from pytest_torchmem import notes
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.programs import keeper
from pytest_torchmem.programs.overlay.overlay import find_library
from pytest_torchmem.programs.run_folder import RunEnd, RunFolder, RunRequest
from pytest_torchmem.programs.startup import ENVIRONMENT_VARIABLE
from pytest_torchmem.programs.verdict import Verdict
from pytest_torchmem.virtual_gpu.build import build_libraries
from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings

_PTH_FILE = "pytest_torchmem_virtual_gpu.pth"
_FORWARDED = {
    signal.SIGINT: keeper.INTERRUPT,
    signal.SIGTERM: signal.SIGTERM,
    signal.SIGHUP: signal.SIGTERM,
}


@dataclass(frozen=True)
class RunOutcome:
    """One run of a program."""

    seen: Verdict | None
    """Of all that ran, even if the program then failed."""
    failure: str
    """Why there is no verdict, as the rest of a sentence about the program. Empty if there is."""
    was_interrupted: bool
    withheld: Sequence[str]

    @property
    def verdict(self) -> Verdict | None:
        return None if self.failure else self.seen


def run_program(
    settings: VirtualGpuSettings,
    arguments: Sequence[str],
    request: RunRequest,
    output: IO[bytes] | None = None,
) -> RunOutcome:
    """Runs ``python ARGUMENTS``. It has our standard streams, unless it is given an ``output``."""
    _check_installation()
    build_libraries()  # So that what is missing is said once, and by this process.
    with tempfile.TemporaryDirectory(prefix="torchmem-") as path:
        folder = RunFolder(path)
        find_library(folder.path)  # Likewise.
        folder.write_request(request)
        ours = [keeper.__file__, path, settings.to_json(), str(os.getpid())]
        process = subprocess.Popen(
            [sys.executable, *ours, *arguments],
            stdin=subprocess.DEVNULL if output else None,
            stdout=output,
            stderr=output,
            close_fds=False,
        )
        with _forwarding_signals(process) as signals:
            process.wait()
        if (end := folder.end()) is None:
            if not signals:
                raise MeasurementError(f"our own process ended with status {process.returncode}.")
            end = RunEnd(0, False, [])
        processes = folder.processes_on_gpu()
        seen = _worst(folder.verdicts(), processes)
    failure = "was interrupted" if signals else _failure(end, seen, processes)
    was_interrupted = bool(signals) or end.status == -signal.SIGINT
    return RunOutcome(seen, failure, was_interrupted, end.withheld)


def _check_installation() -> None:
    """Without our .pth file, the program would have the machine's real GPU, or none."""
    files = (Path(folder, _PTH_FILE) for folder in sys.path)
    if not any(file.is_file() and ENVIRONMENT_VARIABLE in file.read_text() for file in files):
        raise MeasurementError(
            f"{_PTH_FILE} is missing or old. Install pytest-torchmem again with pip."
        )


@contextmanager
def _forwarding_signals(process: "subprocess.Popen[bytes]") -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        process.send_signal(_FORWARDED[signal.Signals(number)])

    # Under nohup, a hangup is to be ignored.
    heeded = [n for n in _FORWARDED if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, forward) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _worst(verdicts: Sequence[Verdict], processes: int) -> Verdict | None:
    worst = max(verdicts, key=lambda one: (not one.fits, one.needed), default=None)
    if worst is None or processes < 2:
        return worst
    found = (*worst.details.notes, notes.SEVERAL_PROCESSES.format(count=processes))
    return replace(worst, details=worst.details._replace(notes=found))


def _failure(end: RunEnd, seen: Verdict | None, processes: int) -> str:
    if end.status == -signal.SIGINT:
        return "was interrupted"
    if end.status < 0:
        return f"was killed by signal {-end.status} ({signal.strsignal(-end.status)})"
    if end.status and not (seen and seen.ended_by_running_out):
        return f"failed with exit status {end.status}"
    if seen is None:
        if processes:
            return "used the GPU, but ended before its figures could be read"
        return "put nothing on the GPU, and may need an argument such as --device cuda"
    return ""
