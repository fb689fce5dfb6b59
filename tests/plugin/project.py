"""A user's project in a temporary directory."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]

HEADER = """\
import os
import pytest
import torch

def allocate(kib=None):
    return torch.empty(1024 * (kib or int(os.environ["KIB"])), dtype=torch.uint8)

"""


def measured(*names):
    """The source of tests whose peak is the ``kib`` of the run."""
    return "".join(f"@pytest.mark.torchmem\ndef {name}():\n    allocate()\n\n" for name in names)


class Project:
    def __init__(self, pytester, monkeypatch):
        self.pytester, self.path, self._monkeypatch = pytester, pytester.path, monkeypatch
        monkeypatch.setenv("COLUMNS", "80")
        # Other plugins, and the garbage collections of this one, would take most of the time.
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        monkeypatch.setenv("PYTEST_ADDOPTS", "-p torchmem -p no:unraisableexception")
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("KIB", "100")
        # A file that is rewritten within a second would be read from stale bytecode.
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        self.file("pytest.ini", "[pytest]")

    def file(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def write(self, source, name="test_net.py", preamble=""):
        return self.file(name, HEADER + preamble + textwrap.dedent(source))

    def run(self, *arguments, kib=100, **keywords):
        self._monkeypatch.setenv("KIB", str(kib))
        return self.pytester.runpytest_inprocess(*arguments, **keywords)

    def record(self, *arguments, kib=100):
        result = self.run("--torchmem-update", *arguments, kib=kib)
        assert result.ret == 0
        return result

    def follow_advice(self, result, kib=100):
        """Runs the commands that the failures suggest, split into words by a real shell."""
        commands = re.findall(
            r"^(?:If this is intended|Then accept it): (.*)", str(result.stdout), re.M
        )
        assert commands
        for command in commands:
            script = "pytest() { printf '%s\\0' \"$@\"; }; " + command
            words = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
            self.run(*words.decode().split("\0")[:-1], kib=kib).assert_outcomes(passed=1)

    def files(self, directory="baselines"):
        """The bytes of everything in the baseline directory."""
        top = self.path / directory
        paths = sorted(path for path in top.rglob("*") if path.is_file())
        return {path.relative_to(top).as_posix(): path.read_bytes() for path in paths}

    def tests(self, file="test_net.json"):
        return json.loads(self.files().get(file, '{"tests": {}}'))["tests"]

    def peaks(self, file="test_net.json"):
        """In KiB, of each test's ``step`` on the CPU."""
        tests = self.tests(file).items()
        return {name: test["step"]["cpu"]["figures"]["peak"] / 1024 for name, test in tests}

    def edit(self, change, file="test_net.json"):
        """Lets ``change`` alter the tests of a baseline file."""
        path = self.path / "baselines" / file
        document = json.loads(path.read_bytes())
        change(document["tests"])
        path.write_text(json.dumps(document), encoding="utf-8")


def summary_of(result):
    """The lines of the torchmem section, with single spaces."""
    found = re.search(r"^=+ torchmem =+\n(.*?)^=+ ", result.stdout.str(), re.M | re.S)
    return [" ".join(line.split()) for line in found[1].splitlines()] if found else []


def prose_of(result):
    """All output on one line, for sentences that may have been wrapped."""
    return " ".join((result.stdout.str() + " " + result.stderr.str()).split())


def failed_tests(result):
    return set(re.findall(r"^(?:FAILED|ERROR) \S*?::(\S+)", result.stdout.str(), re.M))


def failure_of(result):
    """The lines of the first failure's message, with single spaces."""
    found = re.search(r"^_+ \S+ _+\n(.*?)^(_+ |=+ |-+ Captured)", result.stdout.str(), re.M | re.S)
    return [" ".join(line.split()) for line in found[1].splitlines()]


def opening_of(result):
    """Its first paragraph."""
    lines = failure_of(result)
    return lines[: lines.index("")]
