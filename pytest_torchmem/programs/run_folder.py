"""The temporary folder through which the command and the processes of one run talk."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pytest_torchmem.multiprocess.serialization import decode, encode
from pytest_torchmem.programs.verdict import Verdict


@dataclass(frozen=True)
class RunRequest:
    """What the command asks of a run."""

    steps: int | None
    """``None`` lets the program run to its end."""
    writable: list[str] = field(default_factory=list)
    number: int | None = None
    """For ``torchmem fit``: the number that is being tried."""
    traces: str | None = None
    """For ``torchmem fit``: the folder that has a trace for each number so far."""


@dataclass(frozen=True)
class RunEnd:
    """How the program's first process ended."""

    status: int
    """Its exit status, or minus the signal that killed it."""
    was_stopped: bool
    """A process had made its steps, and so we ended the program."""
    withheld: list[str]
    """The paths that it believes it has changed."""


class RunFolder:
    """Each file is written by one process, and appears whole."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.stop_file = self.path / "stop"

    def write_request(self, request: RunRequest) -> None:
        self._write("request", request)

    def request(self) -> RunRequest:
        return decode((self.path / "request").read_text(), RunRequest)

    def write_end(self, end: RunEnd) -> None:
        self._write("end", end)

    def end(self) -> RunEnd | None:
        path = self.path / "end"
        return decode(path.read_text(), RunEnd) if path.exists() else None

    def mark_gpu_used(self) -> None:
        (self.path / f"{os.getpid()}.used").touch()

    def processes_on_gpu(self) -> int:
        return len(list(self.path.glob("*.used")))

    def write_verdict(self, verdict: Verdict) -> None:
        self._write(f"{os.getpid()}.verdict", verdict)

    def verdicts(self) -> list[Verdict]:
        return [decode(path.read_text(), Verdict) for path in sorted(self.path.glob("*.verdict"))]

    def _write(self, name: str, value: object) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_text(encode(value))
        partial.replace(self.path / name)
