import errno
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from pytest_torchmem.baselines.store import BaselineStore
from pytest_torchmem.errors import BaselineError
from tests.checks.samples import entry, key, layer

WRITER = """
import os, sys
from pathlib import Path
from pytest_torchmem.baselines.store import BaselineStore
from tests.checks.samples import entry, key

def add(test, file="a.json"):
    BaselineStore(Path(sys.argv[1])).apply(file, {key(test): entry()}, set(), None)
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


@pytest.mark.parametrize("linked", ["shared", "shared/a.json"])
def test_directories_that_share_a_folder_or_a_file_take_turns(tmp_path, linked):
    add(tmp_path, "old", "shared/a.json")
    code = "sys.stdin.read()\nfor n in range(40): add(f'{os.getpid()}-{n}', 'shared/a.json')"
    writers = []
    for name in "abc":
        (tmp_path / name / linked).parent.mkdir(parents=True)
        (tmp_path / name / linked).symlink_to(tmp_path / linked)
        writers.append(start(code, tmp_path / name))
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(recorded(tmp_path / "shared")) == 1 + 3 * 40
    assert os.listdir(tmp_path / "shared") == ["a.json"]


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


OPENING = '{"format_version": 1, "tests": {"test_a": {"step": {"cpu": {"figures": ['


@pytest.mark.parametrize(
    ("head", "tail", "message"),
    [
        ("[", "[]]", "does not begin like a baseline file"),
        ('{"tests": [', "[]]}", "does not begin like a baseline file"),
        ('{"format_version": 1, "tests": {"a": [', "]}}", "does not begin like a baseline file"),
        ('{"format_version": 99, "new": [', "[]]}", "Upgrade pytest-torchmem"),
        ("{\n<<<<<<< HEAD\n", "}", "line 2: an unresolved merge conflict"),
        (OPENING, "", "it is cut short"),
    ],
)
def test_other_large_json_is_refused_by_name_without_being_loaded(tmp_path, head, tail, message):
    size = 24 * 2**20
    (tmp_path / "a.json").write_text(head + "[]," * (size // 3) + tail, encoding="utf-8")
    store = BaselineStore(tmp_path)
    tracemalloc.start()
    try:
        assert store.has_any() == ("format_version" in head)
        with pytest.raises(BaselineError, match=rf"a\.json: .*{message}"):
            store.tests("a.json")
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_file_opens_however_it_was_saved(tmp_path, encoding):
    layers = {f"blocks.{n}": layer(settings={"stride": [2, 2]}, peak=n) for n in range(1, 20_000)}
    entries = {key('test["é\\]'): entry(layers)}
    BaselineStore(tmp_path).apply("a.json", entries, set(), "a.py")
    path = tmp_path / "a.json"
    assert path.stat().st_size > 2**20
    assert BaselineStore(tmp_path).contents("a.json").entries == entries
    backwards = json.loads(path.read_bytes(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    path.write_text(json.dumps(backwards, ensure_ascii=False) + "\r\n", encoding=encoding)
    assert BaselineStore(tmp_path).contents("a.json").entries == entries


def test_running_out_of_memory_names_the_file(tmp_path, monkeypatch):
    def exhausted(*args, **kwargs):
        raise MemoryError

    add(tmp_path, "old")
    monkeypatch.setattr(json, "loads", exhausted)
    with pytest.raises(BaselineError, match=r"a\.json: there is not enough memory"):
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
