"""Makes a tree of files, runs code on it under the overlay, and tells whether it was touched."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import pytest_torchmem
from pytest_torchmem.programs.overlay import Overlay
from pytest_torchmem.virtual_gpu.settings import ENVIRONMENT_VARIABLE

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD and /proc")

PRELUDE = """
from pytest_torchmem.programs.overlay import install
install()
import os, shutil, subprocess, sys
from pathlib import Path
"""


def make_tree(root, files):
    """A Path as the content makes a symlink, and None a folder."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def snapshot(root):
    """The kernel sets a new ctime at any change, so even one that is undone shows."""
    found = {}
    for path in (root, *root.rglob("*")):
        status = path.lstat()
        is_small = not path.is_symlink() and path.is_file() and status.st_size < 2**24
        facts = status.st_ino, status.st_mode, status.st_mtime_ns, status.st_ctime_ns
        found[path.relative_to(root).as_posix()] = (*facts, is_small and path.read_bytes())
    return found


def files_in(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


def plain_environment(**variables):
    """Without a virtual GPU or caches of the user's choosing."""
    dropped = (ENVIRONMENT_VARIABLE, "HF_", "HUGGINGFACE_", "TORCH_", "TRITON_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    package = str(Path(pytest_torchmem.__file__).parent.parent)
    return kept | {"PYTHONPATH": package} | {name: str(one) for name, one in variables.items()}


class Project:
    """A working directory with old files, and the overlay for one run in it."""

    def __init__(self, folder, files, writable=()):
        self.root, self.scratch = make_tree(folder / "project", files), folder / "scratch"
        self.root.mkdir(exist_ok=True)
        self._before = snapshot(self.root)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            self.overlay = Overlay(self.scratch, [Path(name) for name in writable])

    def run(self, *command, **variables):
        environment = self.overlay.environment(plain_environment(**variables))
        done = subprocess.run(
            command, cwd=self.root, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, source, **variables):
        return self.run(sys.executable, "-c", PRELUDE + dedent(source), **variables)

    def shell(self, script):
        return self.run("sh", "-ec", script).split()

    def discard(self):
        paths = [path for path in self.overlay.discard() if path.is_relative_to(self.root)]
        return [path.relative_to(self.root).as_posix() for path in paths]

    def changed(self):
        """Every path that is not as it was, without the folders unless they came or went."""
        before, after = self._before, snapshot(self.root)
        differ = {name for name in before | after if before.get(name) != after.get(name)}
        old_folders = {name for name in before if (self.root / name).is_dir()}
        return sorted(differ - old_folders)

    def is_untouched(self):
        return snapshot(self.root) == self._before
