"""Whatever a program does to files, it gets the kernel's answers, and the disk stays as it was."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pytest_torchmem.programs.overlay import Overlay
from tests.programs.overlay import operations
from tests.programs.overlay.trees import make_tree, needs_linux, plain_environment, snapshot

pytestmark = needs_linux

TREE = {
    "a/a": "first",
    "a/b/a": "second",
    "a/b/b": None,
    "a/c": Path("b/a"),
    "b": "third",
    "c": Path("a/b"),
}
# Most paths exist or nearly do, or most operations would fail.
LIKELY = [*TREE, "a", "a/b", "d", "d/a", "d/b", "d/b/a", "a/d", "c/a", "c/d", "a/b/d"]
ODD = ["a/", "b/", "c/", "d/", "a/.", "c/../a", "./b", "a//b", "b/a", "a/b/b/a", "a/c/"]
PATHS = st.sampled_from(LIKELY * 3 + ODD)
NAMES = st.sampled_from([*operations.OPERATIONS, *["rename"] * 5, "mkdir"])


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    plain = plain_environment()
    overlaid = Overlay(tmp_path_factory.mktemp("scratch")).environment(plain)
    command = [sys.executable, operations.__file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=plain, **pipes) as without,
        subprocess.Popen(command, env=overlaid, **pipes) as under,
    ):
        yield without, under


def results(worker, root, steps):
    print(json.dumps([str(root), steps]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


# Shrinking takes minutes, and the first step that differs says enough.
@settings(max_examples=100, phases=[Phase.generate])
@given(steps=st.lists(st.tuples(NAMES, PATHS, PATHS), min_size=12, max_size=30))
def test_random_operations(workers, tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("trees")
    changed, kept = (make_tree(folder / name / "root", TREE) for name in ("changed", "kept"))
    before = snapshot(kept)
    found, expected = results(workers[1], kept, steps), results(workers[0], changed, steps)
    for step, one, other in zip(steps, found, expected, strict=True):
        # A file that is renamed to "its parent/" has two faults. Linux 7 reports the other first.
        if "rename" in step[0] and "/" in (step[1][-1:], step[2][-1:]) and other[0] == "ENOTEMPTY":
            other[0] = "ENOTDIR" if one[0] == "ENOTDIR" else other[0]
        assert one == other, step
    assert snapshot(kept) == before
