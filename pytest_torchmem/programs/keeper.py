"""The process between the command and the program. It cleans up, even if the command is killed.

``python keeper.py FOLDER GPU_SETTINGS COMMAND_PID ARGUMENTS...``
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from pytest_torchmem.programs import startup
from pytest_torchmem.programs.run_folder import RunEnd, RunFolder
from pytest_torchmem.virtual_gpu import settings

INTERRUPT = signal.SIGUSR1
"""The command has had a SIGINT. From a terminal, so have we and the program."""
_GRACE, _POLL, _SAME_KEYSTROKE = 5.0, 0.02, 0.2  # Seconds.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Keeper:
    """Runs the program, and then kills all that it has started."""

    def __init__(self, folder: RunFolder, command_pid: int) -> None:
        self._folder, self._command_pid = folder, command_pid
        self._signals: set[int] = set()
        self._prctl = ctypes.CDLL(None).prctl

    def run(self, gpu_settings: str, arguments: list[str]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, INTERRUPT):
            signal.signal(number, lambda number, frame: self._signals.add(number))
        # A daemon whose parent has ended becomes our child, and so can still be found.
        self._prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        environment = os.environ | {
            settings.ENVIRONMENT_VARIABLE: gpu_settings,
            startup.ENVIRONMENT_VARIABLE: str(self._folder.path),
        }
        try:
            program = subprocess.Popen(
                [sys.executable, *arguments],
                env=environment,
                close_fds=False,  # For arguments such as <(cat config).
                preexec_fn=lambda: self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0),
            )
            status = self._wait_for(program)
        finally:
            _kill_descendants()
        self._folder.write_end(RunEnd(status or 0, status is None, []))
        if self._is_orphan():
            shutil.rmtree(self._folder.path, ignore_errors=True)

    def _wait_for(self, program: "subprocess.Popen[bytes]") -> int | None:
        """Its exit status, or ``None`` if it has made its steps."""
        while program.poll() is None:
            if self._folder.stop_file.exists():
                return None
            if self._signals or self._is_orphan():
                return self._interrupt(program)
            time.sleep(_POLL)
        return program.returncode

    def _interrupt(self, program: "subprocess.Popen[bytes]") -> int:
        time.sleep(_SAME_KEYSTROKE)
        if signal.SIGINT not in self._signals:
            program.send_signal(signal.SIGINT if INTERRUPT in self._signals else signal.SIGTERM)
        try:
            return program.wait(_GRACE)
        except subprocess.TimeoutExpired:
            return -signal.SIGKILL

    def _is_orphan(self) -> bool:
        return os.getppid() != self._command_pid


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        # All stand still before any dies, or a parent would report the death of its workers.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in descendants:
                with suppress(psutil.Error):
                    process.send_signal(number)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(_POLL)


if __name__ == "__main__":
    Keeper(RunFolder(sys.argv[1]), int(sys.argv[3])).run(sys.argv[2], sys.argv[4:])
