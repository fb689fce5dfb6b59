import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.errors import BaselineError
from tests.checks.samples import entry, key

WRITER = """
import os, sys
from pathlib import Path
from pytest_torchmem.baselines.store import BaselineStore
from tests.checks.samples import entry, key

def add(test):
    BaselineStore(Path(sys.argv[1])).apply("a.json", {key(test): entry()}, set(), None)
"""


def start(code, directory):
    command = [sys.executable, "-c", WRITER + code, directory]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE)


def add(directory, test, file="a.json"):
    BaselineStore(directory).apply(file, {key(test): entry()}, set(), None)


def recorded(directory):
    return set(BaselineStore(directory).tests("a.json"))


def test_runs_that_update_at_once_lose_nothing_and_leave_nothing(tmp_path):
    code = "sys.stdin.read()\nfor n in range(30): add(f'{os.getpid()}-{n}')"
    writers = [start(code, tmp_path) for _ in range(3)]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(recorded(tmp_path)) == 3 * 30
    assert os.listdir(tmp_path) == ["a.json"]


@pytest.mark.parametrize(
    ("death", "survivors"),
    [
        ("os.fsync = lambda fd: (os.ftruncate(fd, 9), os._exit(9))", {"old"}),
        ("Path.replace = lambda a, b: (os.replace(a, b), os._exit(9))", {"old", "new"}),
    ],
    ids=["in-mid-write", "after-the-rename"],
)
def test_a_killed_write_leaves_the_old_file_or_the_new(tmp_path, death, survivors):
    add(tmp_path, "old")
    with start(f"{death}\nadd('new')", tmp_path) as writer:
        assert writer.wait() == 9
    assert recorded(tmp_path) == survivors
    add(tmp_path, "next")
    assert recorded(tmp_path) == survivors | {"next"}
    assert os.listdir(tmp_path) == ["a.json"]


def test_a_full_disk_damages_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    add(tmp_path, "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BaselineError, match=r"cannot write .*a\.json: No space left"):
        add(tmp_path, "new")
    assert recorded(tmp_path) == {"old"}
    assert os.listdir(tmp_path) == ["a.json"]


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.json").open("wb") as stream:
        stream.truncate(256 * 2**20 + 1)
    with pytest.raises(BaselineError, match="268,435,457 B is over the limit of 268,435,456 B"):
        recorded(tmp_path)


def test_no_file_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    add(tmp_path, "old")
    size = (tmp_path / "a.json").stat().st_size
    monkeypatch.setattr("pytest_torchmem.baselines.file_format.MAX_BYTES", size)
    with pytest.raises(BaselineError, match=r"cannot write .* over the limit"):
        add(tmp_path, "new")
    assert recorded(tmp_path) == {"old"}


def test_a_link_and_a_mode_outlast_an_update(tmp_path):
    add(tmp_path, "old", "real.json")
    (tmp_path / "real.json").chmod(0o664)
    (tmp_path / "a.json").symlink_to("real.json")
    add(tmp_path, "new")
    assert set(BaselineStore(tmp_path).tests("real.json")) == {"old", "new"}
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o664


def test_the_last_entry_takes_its_file_and_folders_along(tmp_path):
    add(tmp_path, "old", "deep/er/a.json")
    BaselineStore(tmp_path).apply("deep/er/a.json", {}, {key("old")}, None)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("text", "gated"), [('{"accuracy": 0.9}', False), ('{"format_version": 1, <<<', True)]
)
def test_a_damaged_baseline_keeps_the_gate_shut_but_other_json_does_not(tmp_path, text, gated):
    (tmp_path / "a.json").write_text(text, encoding="utf-8")
    assert BaselineStore(tmp_path).has_any("cpu") == gated
