"""``torchmem merge``, alone and as git's driver."""

import errno
import os
from pathlib import Path

import pytest

from pytest_torchmem.baselines import file_format
from tests.support.repositories import DRIVER, FILE, net, text_of

OLD, OURS, THEIRS = net(1, 1), net(2, 1), net(1, 3)


def merge(repo, *texts):
    for name, text in zip(("base", "ours", "theirs"), texts, strict=True):
        repo.file(name, text_of(text) if isinstance(text, dict) else text)
    return repo.torchmem("merge", "base", "ours", "theirs")


def test_every_way_in_which_two_sides_can_change_an_entry(repo):
    varying = THEIRS._replace(runs=5, ranges={"peak": (1, 9999)})
    cases = {  # The base, ours, theirs and the result.
        "same": (OLD, OLD, OLD, OLD),
        "ours": (OLD, OURS, OLD, OURS),
        "theirs": (OLD, OLD, THEIRS, THEIRS),
        "alike": (OLD, OURS, OURS, OURS),
        "both": (OLD, OURS, THEIRS, OURS._replace(conflict=True)),
        "same_total": (OLD, net(2, 1), net(1, 2), OURS._replace(conflict=True)),
        "varies": (OLD, OURS, varying, varying._replace(conflict=True)),
        "we_add": (None, OURS, None, OURS),
        "they_add": (None, None, THEIRS, THEIRS),
        "both_add": (None, OURS, THEIRS, OURS._replace(conflict=True)),
        "we_delete": (OLD, None, OLD, None),
        "they_delete": (OLD, OLD, None, None),
        "delete_change": (OLD, None, THEIRS, THEIRS._replace(conflict=True)),
        "change_delete": (OLD, OURS, None, OURS._replace(conflict=True)),
        "resolved": (*[OLD._replace(conflict=True)] * 2, THEIRS, THEIRS),
        "only_format": (OLD._replace(lines=None), OLD, THEIRS, THEIRS),
    }
    *sides, expected = ({n: c[i] for n, c in cases.items() if c[i]} for i in range(4))
    answer = merge(repo, *sides)
    assert (answer.status, repo.entries("ours")) == (0, expected)
    assert "--torchmem-update:\n  test_net.py::both\n" in answer.stderr
    assert sorted(os.listdir(repo.path)) == [".git", "base", "ours", "theirs"]


def test_an_empty_base_and_mixed_formats(repo):
    old = (Path(__file__).parents[1] / "baselines" / "format_1.json").read_bytes()
    entries = file_format.loads(old).entries
    assert merge(repo, "", old, {"added": OURS}) == (0, "", "")
    merged = file_format.loads((repo.path / "ours").read_bytes()).entries
    assert merged == {**entries, ("added", "step", "cpu"): OURS}
    assert merge(repo, old, old, text_of(entries, file_format.loads(old).test_file)).status == 0
    assert (repo.path / "ours").read_bytes() == old


@pytest.mark.parametrize("side", range(3))
@pytest.mark.parametrize("bad", ["{", "[]", '{"format_version": 9}', "<<<<<<< HEAD\n{\n"])
def test_bad_input_leaves_ours_alone(repo, side, bad):
    texts = [text_of({"test_a": one}) for one in (OLD, OLD, THEIRS)]
    texts[side] = bad
    answer = merge(repo, *texts)
    assert (answer.status, (repo.path / "ours").read_text()) == (2, texts[1])
    assert answer.stderr.startswith(f"torchmem: error: {('BASE', 'OURS', 'THEIRS')[side]}: ")


def test_a_missing_or_empty_side_and_a_full_disk_leave_ours_alone(repo, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert merge(repo, {"a": OLD}, {"a": OLD}, "").status == 2
    assert "there is no file absent" in repo.torchmem("merge", "base", "ours", "absent").stderr
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in merge(repo, {"a": OLD}, {"a": OLD}, {"a": THEIRS}).stderr
    assert repo.entries("ours") == {"a": OLD}
    assert sorted(os.listdir(repo.path)) == [".git", "base", "ours", "theirs"]


@pytest.mark.parametrize("verb", ["merge", "rebase"])
def test_git_merges_two_branches_with_the_driver(repo, verb):
    repo.use_driver()
    repo.commit(both=OLD, ours=OLD)
    repo.branch("topic")
    repo.write("baselines/sub/test_new.json", first=OURS)
    repo.commit(both=OURS, ours=OURS)
    repo.git("checkout", "main")
    repo.write("baselines/sub/test_new.json", second=THEIRS)
    repo.commit(both=THEIRS, ours=OLD, theirs=THEIRS)
    repo.git("checkout", "topic")
    repo.git(verb, "main", *["--no-edit"] * (verb == "merge"))
    entries = repo.entries()
    assert entries.pop("both").conflict
    assert entries == {"ours": OURS, "theirs": THEIRS}
    assert repo.entries("baselines/sub/test_new.json") == {"first": OURS, "second": THEIRS}
    assert repo.git("status", "--porcelain") == ""


def test_the_manuals_driver_leaves_other_json_to_git(repo):
    repo.use_driver(f"{DRIVER} || git merge-file %A %O %B")
    for branch, text in (("main", "1\n2\n3\n"), ("one", "0\n2\n3\n"), ("two", "1\n2\n4\n")):
        if branch != "main":
            repo.branch(branch)
        repo.file(FILE, text)
        repo.commit()
    repo.git("merge", "--no-edit", "one")
    assert (repo.path / FILE).read_text() == "0\n2\n4\n"
