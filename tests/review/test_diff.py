"""What ``torchmem diff`` says of two sets of baselines."""

import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from pytest_torchmem.baselines import file_format
from pytest_torchmem.baselines.entries import EntryKey, LayerEntry
from tests.reports.samples import Page
from tests.support.repositories import FILE, net, text_of

A = "test_net.py::test_a"


def test_it_opens_with_the_cause_then_has_the_figures_and_the_folded_layers(repo):
    commit = repo.commit(test_a=net(25, 25, 25, 25, setup={"input x": "float32[8, 4]"}))
    repo.write(test_a=net(50, 50, 50, 50, setup={"input x": "float32[16, 4]"}))
    answer = repo.torchmem("diff")
    title, _, name, cause, *rest = answer.lines
    assert title == f"From HEAD ({commit[:7]}) to the working tree: 1 regressed"
    assert name == f"regressed: {A}"
    assert all(word in cause for word in ("input", "8", "16"))
    assert rest == [
        "figure old new change",
        "peak 100.0 KiB 200.0 KiB +100.0%",
        "peak, by layer old new change",
        "blocks.0-3 (Linear) 100.0 KiB 200.0 KiB +100.0 KiB",
    ]
    assert (answer.status, repo.torchmem("diff", "--exit-code").status) == (0, 1)
    repo.commit()
    assert repo.torchmem("diff", "--exit-code").status == 0


@pytest.mark.parametrize("names", [[" HEAD~1 ", "HEAD\r\n"], [" HEAD~1 ... HEAD"], ["HEAD~1.. "]])
def test_spaces_around_a_revision_do_not_count(repo, names):
    repo.commit(test_a=net(25))
    repo.commit(test_a=net(50))
    assert repo.torchmem("diff", *names).lines[0].endswith(": 1 regressed")


def test_the_worst_comes_first(repo):
    flops = {"peak": 1024 * 7, "flops": 5}
    repo.commit(
        a=net(100),
        b=net(100),
        c=net(100),
        gone=net(3),
        old=net(4),
        clash=net(5),
        same=net(6),
        lost=net(7, figures=flops),
        wide=net(8),
        degree=net(9, degrees={"peak": 1}),
    )
    repo.write(
        a=net(50),
        b=net(101),
        c=net(141),
        added=net(2),
        renamed=net(4),
        clash=net(5, conflict=True),
        same=net(6),
        lost=net(7),
        wide=net(8, runs=5, ranges={"peak": (1024, 2**20)}),
        degree=net(9, degrees={"peak": 2}),
    )
    assert [(status, test.partition("::")[2]) for status, test in repo.statuses()] == [
        *[("conflict", "clash"), ("regressed", "degree"), ("regressed", "c"), ("regressed", "b")],
        *[("lost", "lost"), ("removed", "gone"), ("changed", "wide"), ("improved", "a")],
        *[("added", "added"), ("moved", "renamed")],
    ]
    lines = repo.torchmem("diff").lines
    assert lines[0].endswith("1 added, 1 moved, 1 unchanged")
    assert "peak degree n^1 n^2 +1" in lines
    assert "range of peak: none -> 1.0 KiB to 1.0 MiB" in lines
    assert "moved from test_net.py::old" in lines


def test_neither_a_tolerance_nor_a_range_hides_a_recorded_change(repo):
    varies = {"runs": 3, "ranges": {"peak": (1, 2**30)}}
    repo.commit(test_a=net(2048, **varies))
    repo.write(test_a=net(2048, **varies, figures={"peak": 2**21 + 1}))
    assert "peak 2,097,152 B 2,097,153 B +1 B" in repo.torchmem("diff").lines


def test_ranges_of_revisions_are_as_in_git(repo):
    repo.commit(test_a=net(100))
    repo.branch("topic")
    repo.commit(test_a=net(141))
    repo.git("checkout", "main")
    repo.commit("Shrink it", test_a=net(50))
    repo.git("tag", "--annotate", "--message=One", "v1")
    repo.git("checkout", "topic")
    repo.write(test_a=net(7))
    for words, expected in {
        "": (141, 7),
        "main": (50, 7),
        "v1 topic": (50, 141),
        "main..topic": (50, 141),
        "main..": (50, 141),
        "..main": (141, 50),
        "main...topic": (100, 141),
        "main...": (100, 141),
        "...main": (100, 50),
        ":/Shrink HEAD~": (50, 100),
    }.items():
        (entry,) = repo.diff(*words.split())["entries"]
        assert tuple(entry[side]["figures"]["peak"] / 1024 for side in ("old", "new")) == expected


def test_a_renamed_file_is_followed_also_if_it_is_untracked_and_has_regressed(repo):
    repo.write("baselines/test_other.json", test_a=net(1))
    repo.commit(test_a=net(100), test_b=net(5))
    (repo.path / FILE).unlink()
    repo.write("baselines/sub/test_model.json", test_a=net(141), test_b=net(5))
    worse, moved = repo.diff()["entries"]
    assert (worse["status"], worse["moved_from"]["test"]) == ("regressed", A)
    assert (moved["status"], moved["test"]) == ("moved", "sub/test_model.py::test_b")


def test_another_model_in_a_test_of_the_same_name_is_no_move(repo):
    repo.write("baselines/test_other.json", test_c=net(1))
    repo.commit(test_a=net(100), test_b=net(5))
    repo.write(test_b=net(5))
    other = net(3, layers={"": LayerEntry("Cnn", {}, {})})
    repo.write("baselines/test_other.json", test_a=other, test_c=net(1))
    assert repo.statuses() == [("removed", A), ("added", "test_other.py::test_a")]


@pytest.mark.parametrize("version", [1, 2])
def test_an_entry_that_only_changed_its_format_is_unchanged(repo, version):
    old = (Path(__file__).parents[1] / "baselines" / f"format_{version}.json").read_bytes()
    repo.file(FILE, old)
    repo.commit()
    contents = file_format.loads(old)
    newer = {"setup": {"input x": "float32[2]"}, "lines": {"aten::mm": {"peak": 1}}}
    recorded_again = {
        key: one._replace(**newer, environment={**one.environment, "torchmem revision": "2"})
        for key, one in contents.entries.items()
    }
    for entries in (contents.entries, recorded_again):
        repo.file(FILE, file_format.dumps(contents._replace(entries=entries)))
        diff = repo.diff()
        assert (diff["entries"], diff["counts"]["unchanged"]) == ([], len(entries))


def test_a_conflict_that_both_sides_have_is_no_difference_but_is_noted(repo):
    repo.commit(test_a=net(100, conflict=True))
    answer = repo.torchmem("diff", "--exit-code")
    assert answer.status == 0
    assert answer.lines[-1].startswith(f"note: {A} is in conflict on both sides")


def test_another_torch_is_named(repo):
    repo.commit(test_a=net(100))
    repo.write(test_a=net(141, environment={"torch": "2.14.0"}))
    assert "also: recorded with another torch: 2.13.0 -> 2.14.0" in repo.torchmem("diff").lines


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (text_of({"test_a": net(1)})[:-20], "not JSON"),
        ("", "not"),
        ('{"format_version": 99}', "Upgrade pytest-torchmem"),
        (text_of({"test_a": net(1)}).replace("\n", "\n<<<<<<< HEAD\n", 1), "merge conflict"),
    ],
    ids=["cut", "empty", "newer", "markers"],
)
def test_a_damaged_file_is_an_error_and_its_entries_are_not_called_removed(repo, text, cause):
    repo.write("baselines/test_other.json", test_b=net(1))
    repo.commit(test_a=net(100))
    repo.write("baselines/test_other.json", test_b=net(2))
    repo.file(FILE, text)
    for revisions in ([], ["HEAD~", "HEAD"], ["HEAD", "HEAD~"]):
        answer = repo.torchmem("diff", *revisions)
        assert answer.status == 2
        assert "cannot read test_net.json in " in answer.stderr
        assert cause in answer.stderr
        assert answer.lines[0].endswith("1 file not compared")
        assert [test for _, test in repo.statuses(*revisions)] == ["test_other.py::test_b"]
        if not revisions:
            repo.commit()


def test_other_json_is_ignored(repo):
    for name, text in {"a": "[1]", "b": "{", "c": '{"format_version": "1.0", "loss": 2}'}.items():
        repo.file(f"baselines/{name}.json", text)
    repo.commit(test_a=net(100))
    repo.file("baselines/d.json", '{"format_version": 1, "accuracy": 0.9}')
    assert repo.torchmem("diff", "--exit-code")[::2] == (0, "")


def test_users_text_stays_text(repo):
    odd = "a|b`<img src=x>@you\x1b[31m\n# é"
    file = f"baselines/-{odd}*.json"
    repo.commit()
    repo.git("tag", tag := "v<b>`|1")
    for kib in (100, 141):
        model = net(kib, layers={odd: LayerEntry(odd, {}, {"peak": 1024 * kib})})
        repo.file(file, text_of({EntryKey(odd, odd, odd): model}, odd))
        repo.commit()
    for revisions in ([tag], ["HEAD~", "HEAD"]):
        assert "\x1b" not in (text := repo.torchmem("diff", *revisions).stdout)
        assert "\\x1b[31m\\n# é" in text
        markdown = repo.torchmem("diff", "--format=md", *revisions).stdout
        page = Page(MarkdownIt("commonmark").enable("table").render(markdown))
        tags = [tag for tag, _ in page.elements]
        assert ({"img", "b", "h1"} & set(tags), tags.count("td")) == (set(), 7)
    assert repo.diff("HEAD~")["entries"][0]["name"] == odd


def test_markdown_fits_in_a_comment(repo):
    names = [f"test_{'x' * 150}_{number}" for number in range(300)]
    repo.commit(**dict.fromkeys(names, net(1)))
    repo.write(**dict.fromkeys(names, net(2)))
    markdown = repo.torchmem("diff", "--format=md").stdout
    assert len(markdown.encode()) <= 65536
    assert "of 300 changed entries" in markdown
    assert len(json.loads(repo.torchmem("diff", "--format=json").stdout)["entries"]) == 300
