"""``torchmem log``."""

import json
import os
import subprocess

import pytest

from pytest_torchmem.baselines import file_format
from tests.reports.samples import Page
from tests.support.repositories import FILE, net, text_of


def peaks(repo, *arguments):
    """In KiB, by test."""
    report = repo.path.parent / "log.json"
    assert repo.torchmem("log", *arguments, "--report", report).status == 0
    entries = json.loads(report.read_bytes())["entries"]
    return {one["test"]: [p["amount"] / 1024 for p in one["figures"]["peak"]] for one in entries}


def test_creep_adds_up_and_the_most_grown_comes_first(repo):
    commits = [
        repo.commit(f"Step {n}", test_a=net(5), test_b=net(100 + 2 * n), test_c=net(9 - n // 2))
        for n in range(3)
    ]
    repo.commit("Nothing")
    first, second, third = (commit[:7] for commit in commits)
    lines = repo.torchmem("log").lines
    assert lines[0].endswith(": 2 of 3 entries changed")
    assert lines[2:10] == [
        "test_net.py::test_b",
        "peak: 100.0 KiB -> 104.0 KiB (+4.0%) in 2 changes",
        "commit date amount change in all subject",
        f"{first} 2026-03-04 100.0 KiB Step 0",
        f"{second} 2026-03-04 102.0 KiB +2.0% +2.0% Step 1",
        f"{third} 2026-03-04 104.0 KiB {2 / 102:+.1%} +4.0% Step 2",
        "",
        "test_net.py::test_c",
    ]
    assert lines[-1] == f"test_net.py::test_a: peak 5.0 KiB since {first}"


def test_a_pattern_and_a_figure_choose(repo):
    for n in (1, 2):
        both = net(n, figures={"peak": n, "flops": 10 * n}, degrees={"flops": n})
        repo.commit(**{"test_a[x]": both, "test_ax": net(n)})
    assert list(peaks(repo, "test_a[x]")) == ["test_net.py::test_a[x]"]
    assert list(peaks(repo, "net*::test_a?")) == ["test_net.py::test_a[x]", "test_net.py::test_ax"]
    answer = repo.torchmem("log", "--figure=FLOPs")
    assert "flops: 10 FLOP (n^1) -> 20 FLOP (n^2) (+100.0%) in 1 change" in answer.lines
    assert "peak" not in answer.stdout
    assert "no entry matches 'other'" in repo.torchmem("log", "other").stderr
    assert "Did you mean 'peak'?" in repo.torchmem("log", "--figure=peek").stderr


def test_it_follows_a_test_a_file_and_the_directory_that_were_renamed(repo):
    repo.commit(test_a=net(1))
    repo.commit(test_a=net(2))
    repo.commit(test_b=net(2))
    (repo.path / FILE).unlink()
    repo.write("baselines/test_model.json", test_b=net(3))
    repo.commit()
    repo.git("mv", "baselines", "kept")
    repo.file("pytest.ini", "[pytest]\ntorchmem_baseline_dir = kept")
    repo.commit()
    repo.file("kept/test_model.json", text_of({"test_b": net(4)}, "test_model.py"))
    repo.commit()
    assert peaks(repo) == {"test_model.py::test_b": [1, 2, 3, 4]}


def test_a_merge_is_one_step_and_a_conflict_is_no_measurement(repo):
    repo.commit(test_a=net(1), test_b=net(50))
    repo.branch("topic")
    repo.commit(test_a=net(1), test_b=net(70))
    repo.commit(test_a=net(1), test_b=net(60))
    repo.git("checkout", "main")
    repo.commit(test_a=net(2), test_b=net(50))
    repo.git("merge", "--no-edit", "topic")
    repo.commit(test_a=net(9, conflict=True), test_b=net(60))
    assert "test_net.py::test_a (in conflict after a merge)" in repo.torchmem("log").lines
    repo.commit(test_a=net(3), test_b=net(60))
    assert peaks(repo) == {"test_net.py::test_a": [1, 2, 3], "test_net.py::test_b": [50, 60]}


def test_a_damaged_version_is_skipped_and_a_removed_entry_needs_a_pattern(repo):
    repo.commit(test_a=net(1), test_b=net(7))
    repo.file(FILE, "<<<<<<< HEAD\n" + text_of({"test_a": net(9)}))
    damaged = repo.commit()
    removed = repo.commit(test_a=net(2))
    assert peaks(repo) == {"test_net.py::test_a": [1, 2]}
    assert (
        f"note: cannot read test_net.json in {damaged[:7]}: line 1" in repo.torchmem("log").stdout
    )
    assert f"test_b (removed in {removed[:7]})" in repo.torchmem("log", "test_b").stdout


def test_a_long_history_starts_few_processes_and_parses_only_what_changed(repo, monkeypatch):
    entries, stream = {f"test_{n}": net(1) for n in range(20)}, ""
    for number in range(100):
        entries[f"test_{number % 20}"] = net(1 + number)
        text = text_of(entries)
        stream += f"commit refs/heads/main\ncommitter A <a@example.com> {number} +0000\ndata 0\n"
        stream += f"M 100644 inline {FILE}\ndata {len(text)}\n{text}\n"
    repo.git("fast-import", input=stream.encode())
    started, parsed, start, parse = [], [], subprocess.Popen, file_format.entry_from
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(a) or start(*a, **k))
    monkeypatch.setattr(file_format, "entry_from", lambda *a: parsed.append(a) or parse(*a))
    assert peaks(repo)["test_net.py::test_3"] == [1, 4, 24, 44, 64, 84]
    assert len(started) < 12
    assert len(parsed) <= 100 + 3 * 20


def test_the_chart_has_the_amounts_and_a_subject_stays_text(repo):
    subject = "<script>alert(1)</script> ``` \x1b[31m {{ 7 * 7 }}"
    for kib in (50, 75, 100):
        repo.commit(subject, test_a=net(kib))
    answer = repo.torchmem("log", "--report=out/log.html", "--report=out/log.md")
    shown = subject.replace("\x1b", "\\x1b")
    assert answer.stdout.count(shown) == 3
    assert "\n````text\n" in (repo.path / "out/log.md").read_text(encoding="utf-8")
    page = Page((repo.path / "out/log.html").read_text(encoding="utf-8"))
    assert "script" not in dict(page.elements)
    assert page.texts_in("td").count(shown) == 3
    heights = [attributes["cy"] for tag, attributes in page.elements if tag == "circle"]
    assert heights == ["50.0%", "25.0%", "0.0%"]


@pytest.mark.parametrize("name", [FILE, "baselines/new.json", "link.html", "hard.md", "copy.json"])
def test_a_report_never_replaces_a_baseline(repo, name):
    repo.commit(test_a=net(1))
    (repo.path / "link.html").symlink_to(FILE)
    os.link(repo.path / FILE, repo.path / "hard.md")
    repo.write("copy.json", test_a=net(1))
    answer = repo.torchmem("log", "--report", name)
    assert (answer.status, "baseline" in answer.stderr) == (2, True)
    assert repo.entries() == repo.entries("copy.json") == {"test_a": net(1)}
    assert os.listdir(repo.path / "baselines") == ["test_net.json"]
