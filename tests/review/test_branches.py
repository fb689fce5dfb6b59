"""Branches of a real project: ``--torchmem-against``, and tests after a merge."""

import json

import pytest

from pytest_torchmem.review.against import RevisionBaselines
from tests.plugin.project import Project, failed_tests, measured, prose_of, summary_of
from tests.support.repositories import FILE, Repo

MODEL = """
@pytest.mark.torchmem
def test_model():
    model = torch.nn.Sequential(
        torch.nn.Linear(8, {}, bias=False),
        # Far enough apart for git to merge them.
        torch.nn.AdaptiveAvgPool1d(8),
        torch.nn.Linear(8, {}, bias=False),
    )
    model(torch.ones(4, 8))
"""
REPORTS = [f"--torchmem-report=out/r.{suffix}" for suffix in ("md", "json", "html")]


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


@pytest.fixture
def repo(project, monkeypatch, capsys):
    repo = Repo(project.path, monkeypatch, capsys)
    repo.file(".git/info/exclude", "out\n.pytest_cache\n__pycache__\n")
    return repo


def accept(project, repo, kib, *tests):
    project.write(measured(*tests))
    project.record("--torchmem-prune-uncollected", kib=kib)
    return repo.commit()


def reports_of(project):
    files = {name: data.decode() for name, data in project.files("out").items()}
    return files["r.md"], json.loads(files["r.json"]), files["r.html"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--torchmem-repeat=2"],
        ["--torchmem-update"],
        pytest.param(["-p", "xdist", "-n2"], marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_an_accepted_regression_shows_with_its_cause_and_passes(project, repo, flags):
    commit = accept(project, repo, 100, "test_a", "test_gone")
    repo.branch("topic")
    accept(project, repo, 120 if "--torchmem-update" in flags else 141, "test_a", "test_new")
    result = project.run("--torchmem-strict", "--torchmem-against=main", *REPORTS, *flags, kib=141)
    assert result.ret == 0
    summary = summary_of(result)
    assert summary[0] == f"Compared with the baselines of main ({commit[:7]})."
    assert summary[2] == "test_a peak 100.0 KiB 141.0 KiB +41.0%"
    assert summary[3].startswith("cause: larger tensor: aten::empty grew from 100.0 KiB to 141.0")
    assert "accepted: the test passes" in summary
    assert "1 baseline of main is gone test_net.py::test_gone on cpu (peak 100.0 KiB)" in " ".join(
        summary
    )
    assert "not gated" not in prose_of(result) or "--torchmem-update" in flags

    markdown, document, page = reports_of(project)
    for text in (markdown, page):
        assert all(word in text for word in ("+41.0%", "test_gone"))
        assert "If a change is intended" not in text
    assert all(
        word in markdown for word in ("**regressed**, accepted", "larger tensor", commit[:7])
    )
    worse, new = document["measurements"]
    assert (worse["baseline"]["peak"], worse["figures"]["peak"]) == (100 * 1024, 141 * 1024)
    assert (worse["accepted"], worse["passed"], new["status"]) == (True, True, "new")
    assert [one["test"] for one in document["against"]["gone"]] == ["test_net.py::test_gone"]
    assert project.peaks() == {"test_a": 141, "test_new": 141}


@pytest.mark.parametrize(("kib", "change"), [(100, "+100.0%"), (141, "+41.0%")])
def test_a_failing_test_never_looks_fine(project, repo, kib, change):
    """Its own baseline is 50 KiB, and the revision's 100."""
    accept(project, repo, 100, "test_a")
    accept(project, repo, 50, "test_a")
    result = project.run("--torchmem-against=HEAD~", *REPORTS, kib=kib)
    assert failed_tests(result) == {"test_a"}
    assert summary_of(result)[2].endswith(change)
    assert "the test did not pass" in summary_of(result)
    markdown, document, page = reports_of(project)
    for text in (markdown, page):
        assert all(word in text for word in (change, "did not pass", "If a change is intended"))
    assert "accepted" not in markdown
    assert (document["passed"], document["measurements"][0]["status"]) == (False, "regressed")


def test_a_renamed_file_and_a_test_that_mocks_the_machine(project, repo):
    accept(project, repo, 100, "test_a")
    (project.path / "test_net.py").unlink()
    source = """
        @pytest.mark.torchmem
        def test_a(monkeypatch, tmp_path):
            monkeypatch.chdir(tmp_path)
            for name in ("subprocess.Popen", "json.loads", "pathlib.Path.cwd", "os.walk"):
                monkeypatch.setattr(name, None)
            allocate()
    """
    project.write(source, "test_model.py")
    project.record("--torchmem-prune", kib=141)
    result = project.run("--torchmem-against=HEAD", kib=141)
    assert (result.ret, summary_of(result)[2]) == (0, "test_a peak 100.0 KiB 141.0 KiB +41.0%")
    assert "gone" not in prose_of(result)


def test_an_error_in_comparing_is_shown_and_fails_no_test(project, repo, monkeypatch):
    accept(project, repo, 100, "test_a")
    monkeypatch.setattr(RevisionBaselines, "compare", None)
    result = project.run("--torchmem-against=HEAD")
    assert result.ret == 0
    assert "comparing with the revision raised TypeError" in prose_of(result)
    assert "1 shown beside the working tree's baseline, and not that of HEAD" in prose_of(result)


def test_a_revision_without_sound_baselines_fails_no_test_and_a_missing_one_stops(project, repo):
    repo.commit()
    repo.file(FILE, '{"format_version": 99}')
    repo.commit()
    (project.path / FILE).unlink()
    accept(project, repo, 100, "test_a")
    for revision, texts in {
        "HEAD~2": ("has no baselines in baselines", "1 new"),
        "HEAD~": ("cannot read test_net.json in HEAD~", "Upgrade", "1 not compared"),
    }.items():
        result = project.run(f"--torchmem-against={revision}")
        assert result.ret == 0
        assert all(text in prose_of(result) for text in texts)
    for revision in ("absent", "--all", ""):
        result = project.run(f"--torchmem-against={revision}")
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        assert repr(revision) in prose_of(result)


def two_branches(project, repo):
    """Each widens another layer."""
    for branch, widths in {"main": (64, 64), "one": (256, 64), "two": (64, 512)}.items():
        if branch != "main":
            repo.branch(branch)
        project.write(MODEL.format(*widths))
        # Its baselines are added by both branches. The test file is left out of the merge.
        added = project.write(measured(f"test_{branch}") * (branch != "main"), "test_added.py")
        project.record()
        added.unlink()
        repo.commit()


def assert_recorded_again(project, repo):
    project.record()
    project.run("--torchmem-strict").assert_outcomes(passed=3)
    assert repo.entries()["test_model"].figures["weights"] == 8 * (256 + 512) * 4


@pytest.mark.sweep
def test_two_branches_merge_with_the_driver(project, repo):
    two_branches(project, repo)
    repo.use_driver()
    repo.git("merge", "--no-edit", "one")
    project.write(measured("test_one", "test_two"), "test_added.py")
    result = project.run("--torchmem", "--torchmem-tolerance=1000%")
    assert failed_tests(result) == {"test_model"}
    assert "two merged branches changed the baseline" in prose_of(result)
    assert_recorded_again(project, repo)


def test_two_branches_merge_without_the_driver(project, repo):
    two_branches(project, repo)
    assert repo.git("merge", "one", check=False) == 1
    project.write(measured("test_one", "test_two"), "test_added.py")
    before = project.files()
    result = project.run("--torchmem-prune")
    assert (len(failed_tests(result)), project.files()) == (3, before)
    assert "merge conflict. Mend the file with pytest --torchmem-update" in prose_of(result)

    summary = summary_of(project.record("-k", "test_one"))
    assert "mended the merge conflict in test_net.json" in summary
    assert "test_net.json: test_model on cpu" in summary
    assert failed_tests(project.run("--torchmem")) == {"test_model"}
    assert_recorded_again(project, repo)


def test_a_conflict_fails_and_is_rewritten_though_no_figure_has_moved(project, repo):
    accept(project, repo, 100, "test_a")
    before = project.files()
    project.edit(lambda tests: tests["test_a"]["step"]["cpu"].update(conflict=True))
    for flag in ("--torchmem", "--torchmem-against=HEAD", "--torchmem-strict"):
        result = project.run(flag)
        assert failed_tests(result) == {"test_a"}
        assert "1 unchanged" not in summary_of(result)
    project.follow_advice(result)
    assert project.files() == before
