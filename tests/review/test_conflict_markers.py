"""Mending a file in which git has left its markers."""

import random
import re

import pytest

from pytest_torchmem.baselines import store
from pytest_torchmem.baselines.entries import EntryKey
from pytest_torchmem.baselines.store import BaselineStore, read_file
from pytest_torchmem.errors import BaselineError
from tests.support.repositories import FILE, net, step, text_of

OLD = {"test_a": net(1, 1, 1, 1), "test_m": net(5)}
OURS = {"test_a": net(1, 2, 1, 1), "test_m": net(5), "test_x": net(7, 7)}
THEIRS = {"test_a": net(1, 1, 1, 4), "test_m": net(5), "test_y": net(8)}


def conflicted(repo, base, ours, theirs, *options):
    """The text that git makes of them, outside any merge."""
    for name, entries in {"ours": ours, "base": base, "theirs": theirs}.items():
        repo.file(name, text_of(entries) if entries else "")
    count = repo.git("merge-file", *options, "ours", "base", "theirs", check=False)
    return (repo.path / "ours").read_text() if count else None


def merge(repo, base, ours, theirs):
    repo.commit(**base)
    repo.branch("topic")
    repo.commit(**theirs)
    repo.git("checkout", "main")
    repo.commit(**ours)
    assert repo.git("merge", "topic", check=False) == 1


def mend(repo):
    mender = BaselineStore(repo.path / "baselines", mends=True)
    assert mender.files_to_mend() == ["test_net.json"]
    mender.apply("test_net.json", {}, set(), None)
    return repo.entries()


@pytest.mark.parametrize("base", [OLD, {}], ids=["changed", "added"])
@pytest.mark.parametrize("option", ["--quiet", "--diff3", "--zdiff3", "--marker-size=20"])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_text_alone_is_enough(repo, base, option, encoding, newline):
    text = conflicted(repo, base, OURS, THEIRS, option)
    repo.file(FILE, text.replace("\n", newline).encode(encoding))
    entries = mend(repo)
    both = entries.pop("test_a")
    assert (both.conflict, both.figures) == (True, OURS["test_a"].figures)
    assert entries == {"test_m": net(5), "test_x": net(7, 7), "test_y": net(8)}


def test_a_large_file_whose_sides_differ_in_every_line_and_in_their_marks(repo, monkeypatch):
    monkeypatch.setattr(store, "_END_BYTES", 200)
    ours, theirs = text_of(OURS), "\ufeff" + text_of(THEIRS).replace("\n", "\r\n")
    nested = "<<<<<<<<< a\n1\n=========\n2\n>>>>>>>>> b\n"
    repo.file(FILE, f"<<<<<<< HEAD\n{ours}||||||| base\n{nested}=======\n{theirs}>>>>>>> topic\n")
    assert mend(repo) == THEIRS | OURS | {"test_a": OURS["test_a"]._replace(conflict=True)}


def test_the_index_tells_which_side_has_changed_an_entry(repo):
    """git merges the lines of test_m without a marker, into an entry that nobody has measured."""
    base = {**OLD, "test_m": net(1, 2, 3, 4)}
    merge(repo, base, {**OURS, "test_m": net(2, 2, 3, 4)}, {**THEIRS, "test_m": net(1, 2, 3, 5)})
    conflicts = {name: entry.conflict for name, entry in mend(repo).items()}
    assert conflicts == {"test_a": True, "test_m": True, "test_x": False, "test_y": False}


def test_what_was_typed_into_the_file_since_the_merge_is_kept(repo):
    merge(repo, OLD, OURS, THEIRS)
    repo.file(FILE, (repo.path / FILE).read_text().replace("test_m", "test_renamed"))
    assert set(mend(repo)) == {"test_a", "test_renamed", "test_x", "test_y"}


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("=======\n", "", "is out of place"),
        (">>>>>>> theirs\n", "", "is out of place"),
        ("<<<<<<< ours\n", "<<<<<<< ours\n<<<<<<< again\n", "is out of place"),
        ("=======\n", "=======\n}\n", "is not JSON"),
        ('"step": {\n', '"step": {},\n"step": {\n', "mixed up the measurements"),
        ('"figures"', '"figurs"', "unknown key 'figurs'"),
        ('"format_version": 3', '"format_version": 9', "format version 9"),
    ],
)
def test_it_refuses_what_it_cannot_be_sure_of(repo, old, new, why):
    text = conflicted(repo, OLD, OURS, THEIRS).replace(old, new, 1)
    path = repo.file(FILE, text)
    mender = BaselineStore(path.parent, mends=True)
    assert mender.files_to_mend() == []
    with pytest.raises(BaselineError, match=f"Mend the file by hand.*{why}"):
        mender.apply("test_net.json", {step("test_a"): net(1)}, set(), None)
    assert path.read_text() == text


def random_side(rng, base):
    side = dict(base)
    for _ in range(rng.randint(1, 4)):
        key = EntryKey(f"test_{rng.randrange(6)}", rng.choice(["step", "step", "warm"]), "cpu")
        sizes = [rng.choice([1, 1, 1, 2, 3]) for _ in range(rng.choice([1, 4, 4]))]
        side[key] = net(*sizes, setup=rng.choice([{}, {}, {"mode": "train"}]))
        if rng.random() < 0.25 and len(side) > 1:
            del side[key]
    return side


def random_conflicts(repo, count):
    rng = random.Random(0)
    for _ in range(count):
        base = random_side(rng, random_side(rng, {}))
        ours, theirs = random_side(rng, base), random_side(rng, base)
        style = rng.choice(["--quiet", "--diff3", "--zdiff3"])
        if text := conflicted(repo, base, ours, theirs, style):
            yield repo.file(FILE, text), (base, ours, theirs)


COUNTS = [25, pytest.param(1000, marks=pytest.mark.sweep)]


@pytest.mark.parametrize("count", COUNTS)
def test_random_conflicts_keep_every_test_that_the_text_names(repo, count):
    outcomes = []
    for path, _ in random_conflicts(repo, count):
        try:
            entries = read_file(path, mend=True).entries
        except BaselineError as error:
            outcomes.append("refused" if "cannot be sure" in str(error) else str(error))
        else:
            outcomes.append("mended")
            assert {key.test for key in entries} == set(re.findall(r"test_\d", path.read_text()))
    assert set(outcomes) <= {"mended", "refused"}
    assert outcomes.count("mended") > max(count / 4, 9 * outcomes.count("refused"))


@pytest.mark.parametrize("count", COUNTS)
def test_with_the_index_no_entry_is_lost_or_blended(repo, count):
    for path, (base, ours, theirs) in random_conflicts(repo, count):
        rows = ""
        for stage, side in enumerate((base, ours, theirs), start=1):
            blob = repo.git("hash-object", "-w", "--stdin", input=text_of(side).encode())
            rows += f"100644 {blob} {stage}\t{FILE}\n"
        repo.git("update-index", "--index-info", input=rows.encode())
        entries = read_file(path, mend=True).entries
        for key in {*ours, *theirs, *entries}:
            changes = [side.get(key) for side in (ours, theirs) if side.get(key) != base.get(key)]
            if len(changes) == 2 and changes[0] != changes[1]:
                assert entries[key] == (changes[0] or changes[1])._replace(conflict=True)
            elif None in changes:
                assert entries.get(key) in (None, base[key])
            else:
                assert entries[key] == (changes[0] if changes else base[key])
