"""Real git repositories, which know nothing of this machine's configuration."""

import json
import os
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest

from pytest_torchmem.baselines import file_format
from pytest_torchmem.baselines.entries import Entry, EntryKey, LayerEntry
from pytest_torchmem.baselines.file_format import BaselineFile
from pytest_torchmem.cli.main import main

FILE = "baselines/test_net.json"
DRIVER = f"{shlex.quote(sys.executable)} -m pytest_torchmem merge %O %A %B"


def git_environment(above):
    who = {"NAME": "Ada", "EMAIL": "ada@example.com", "DATE": "2026-03-04T12:00:00+00:00"}
    return {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
        "XDG_CONFIG_HOME": os.devnull,
        "GIT_CEILING_DIRECTORIES": str(above),
        **{
            f"GIT_{role}_{key}": one for role in ("AUTHOR", "COMMITTER") for key, one in who.items()
        },
    }


def isolate_git(monkeypatch, above):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    for name, value in git_environment(above).items():
        monkeypatch.setenv(name, value)


def net(*kib, **fields):
    """An entry of a model whose layers have these many KiB at the peak."""
    layers = {
        f"blocks.{i}": LayerEntry("Linear", {}, {"peak": 1024 * n}) for i, n in enumerate(kib)
    }
    whole = {"peak": 1024 * sum(kib)}
    layers |= {"": LayerEntry("Net", {}, whole), "blocks": LayerEntry("ModuleList", {}, whole)}
    return Entry(dict(whole), layers, {"torch": "2.13.0"}, lines={})._replace(**fields)


def step(test):
    return EntryKey(test, "step", "cpu")


def text_of(entries, test_file="test_net.py"):
    """``entries`` is by the name of a test, or by key."""
    keyed = {step(key) if isinstance(key, str) else key: one for key, one in entries.items()}
    return file_format.dumps(BaselineFile(keyed, test_file))


class Answer(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def lines(self):
        return [" ".join(line.split()) for line in self.stdout.splitlines()]


class Repo:
    def __init__(self, path, monkeypatch, capsys=None):
        self.path, self._monkeypatch, self._capsys = path, monkeypatch, capsys
        isolate_git(monkeypatch, path.parent)
        path.mkdir(exist_ok=True)
        self.git("init", "--quiet", "--template=", "--initial-branch=main")

    def git(self, *arguments, check=True, **keywords):
        command = ["git", *map(str, arguments)]
        done = subprocess.run(command, cwd=self.path, capture_output=True, **keywords)
        assert not (check and done.returncode), done.stderr
        return done.stdout.decode().strip() if check else done.returncode

    def file(self, name, data):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    def write(self, file=FILE, **entries):
        test_file = file.rpartition("baselines/")[2].removesuffix(".json") + ".py"
        return self.file(file, text_of(entries, test_file))

    def entries(self, file=FILE):
        entries = file_format.loads((self.path / file).read_bytes()).entries
        return {key.test: entry for key, entry in entries.items()}

    def commit(self, subject="Update", **entries):
        if entries:
            self.write(**entries)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", f"--message={subject}")
        return self.git("rev-parse", "HEAD")

    def branch(self, name, start="main"):
        self.git("checkout", "--quiet", "-b", name, start)

    def use_driver(self, driver=DRIVER):
        self.file(".git/info/attributes", "baselines/**/*.json merge=torchmem\n")
        self.git("config", "merge.torchmem.driver", driver)

    def torchmem(self, *arguments, folder="."):
        self._capsys.readouterr()
        with self._monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
            patch.chdir(self.path / folder)
            patch.setattr(sys, "argv", ["torchmem", *map(str, arguments)])
            main()
        return Answer(ended.value.code, *self._capsys.readouterr())

    def diff(self, *arguments, **keywords):
        return json.loads(self.torchmem("diff", "--format=json", *arguments, **keywords).stdout)

    def statuses(self, *arguments, **keywords):
        return [
            (one["status"], one["test"]) for one in self.diff(*arguments, **keywords)["entries"]
        ]
