"""Finding the baselines, and what is said when git cannot give them."""

import subprocess
import sys

import pytest

from tests.support.repositories import FILE, net

REGRESSED = [("regressed", "test_net.py::test_a")]
SET = "torchmem_baseline_dir = kept/baselines"
SET_IN_TOML = 'torchmem_baseline_dir = "kept/baselines"'


def regress(repo, file=FILE):
    repo.write(file, test_a=net(100))
    repo.commit()
    repo.write(file, test_a=net(141))


def error_of(answer):
    assert (answer.status, answer.stdout) == (2, "")
    assert "Traceback" not in answer.stderr
    return answer.stderr


@pytest.mark.parametrize(
    ("files", "directory"),
    [
        ({"pytest.ini": f"[pytest]\n{SET}"}, "kept/baselines"),
        ({"tox.ini": f"[pytest]\n{SET}", "pyproject.toml": "[project]"}, "kept/baselines"),
        ({"setup.cfg": f"[tool:pytest]\n{SET}", "tox.ini": "[tox]"}, "kept/baselines"),
        ({"pyproject.toml": f"[tool.pytest.ini_options]\n{SET_IN_TOML}"}, "kept/baselines"),
        ({"pyproject.toml": f"[tool.pytest]\n{SET_IN_TOML}"}, "kept/baselines"),
        ({"pytest.toml": f"[pytest]\n{SET_IN_TOML}", "pytest.ini": ""}, "kept/baselines"),
        ({"pytest.ini": "", "tox.ini": f"[pytest]\n{SET}"}, "baselines"),
        ({"pytest.ini": "[pytest]\ntorchmem_baseline_dir = kept\\baselines"}, "kept/baselines"),
        ({"pytest.ini": f"[pytest]\naddopts = -q -o {SET.replace(' ', '')}"}, "kept/baselines"),
        ({"pyproject.toml": "[project]"}, "baselines"),
        ({"setup.py": ""}, "baselines"),
        ({}, "baselines"),
    ],
)
def test_the_directory_is_found_from_a_subfolder_of_a_project_in_a_subfolder(
    repo, files, directory
):
    for name, text in {**files, "tests/unit/empty": ""}.items():
        repo.file(f"project/{name}", text)
    repo.write("baselines/test_other.json", test_b=net(1))
    regress(repo, f"project/{directory}/test_net.json")
    assert repo.statuses(folder="project/tests/unit") == REGRESSED


def test_the_directory_may_be_named_and_a_wrong_one_is_an_error(repo):
    regress(repo, "project/baselines/test_net.json")
    assert "has no baselines in HEAD" in error_of(repo.torchmem("diff", "--exit-code"))
    assert "--baseline-dir" in error_of(repo.torchmem("log"))
    assert repo.statuses("--baseline-dir=project/baselines") == REGRESSED
    assert repo.statuses("--baseline-dir=repo/project/baselines", folder="..") == REGRESSED
    repo.file("pytest.ini", "[pytest]\naddopts = --torchmem-baseline-dir=project/baselines")
    assert repo.statuses() == REGRESSED
    repo.file("pytest.ini", "[pytest")
    assert "cannot read pytest's configuration in " in error_of(repo.torchmem("diff"))


def test_a_directory_that_has_moved_is_followed_but_not_into_another_project(repo):
    regress(repo)
    repo.file("pytest.ini", f"[pytest]\n{SET}")
    repo.write("kept/baselines/test_net.json", test_a=net(141))
    assert repo.statuses() == [("added", "test_net.py::test_a")]
    (repo.path / FILE).unlink()
    assert repo.statuses() == REGRESSED
    assert repo.diff()["notes"][0].endswith("has its baselines in baselines")


@pytest.mark.parametrize(
    ("link", "target"),
    [("baselines", "kept/baselines"), (FILE, "../kept/baselines/test_net.json")],
)
def test_links_inside_the_repository_are_followed(repo, link, target):
    (repo.path / link).parent.mkdir(exist_ok=True)
    (repo.path / link).symlink_to(target)
    regress(repo, "kept/baselines/test_net.json")
    assert repo.statuses() == REGRESSED
    repo.commit()
    assert "peak: 100.0 KiB -> 141.0 KiB (+41.0%) in 1 change" in repo.torchmem("log").lines


def test_links_out_of_the_repository_are_named(repo):
    repo.write("../baselines/test_net.json", test_a=net(1))
    (link := repo.path / "baselines").symlink_to("../baselines")
    repo.commit()
    assert "which is outside the repository" in error_of(repo.torchmem("diff"))
    link.unlink()
    link.mkdir()
    (link / "shared").symlink_to("../../baselines")
    (link / "loop").symlink_to(".")
    repo.commit(test_a=net(1))
    answer = repo.torchmem("diff")
    assert (answer.status, repo.statuses()) == (2, [])
    assert "cannot read shared in HEAD" in answer.stderr


@pytest.mark.parametrize("command", ["diff", "log"])
def test_no_commit_no_repository_and_no_git_are_each_named(repo, monkeypatch, command):
    repo.write(test_a=net(1))
    assert "has no commit yet" in error_of(repo.torchmem(command))
    (repo.path / ".git").rename(repo.path / "hidden")
    monkeypatch.setenv("LANGUAGE", "de")
    assert "is not in a git repository" in error_of(repo.torchmem(command))
    monkeypatch.setenv("PATH", "")
    assert "git is needed, and is not on PATH" in error_of(repo.torchmem(command))


def test_a_revision_is_never_an_option_or_a_command(repo):
    regress(repo)
    for name in (
        "--output=made",
        "-h",
        "$(touch made)",
        "^HEAD",
        "HEAD:baselines",
        "a\x1b[2J",
        " ",
    ):
        error = error_of(repo.torchmem("diff", "--", name))
        assert repr(name) in error
    assert not (repo.path / "made").exists()


def test_a_shallow_clone_says_what_it_lacks(repo):
    regress(repo)
    repo.branch("topic")
    repo.commit()
    options = ("--quiet", "--depth=1", "--no-single-branch")
    repo.git("clone", *options, repo.path.as_uri(), "../clone")

    def run(*words):
        return repo.torchmem(*words, folder="../clone")

    assert repo.statuses("origin/main", folder="../clone") == REGRESSED
    assert "Did you mean 'origin/main'?" in error_of(run("diff", "main"))
    assert "shallow clone, which may lack it" in error_of(run("diff", "HEAD~"))
    assert "in this shallow clone" in error_of(run("diff", "origin/main..."))
    assert "note: this is a shallow clone" in run("log").stdout


def test_the_users_configuration_changes_nothing_and_no_file_is_changed(repo, monkeypatch):
    regress(repo, "sub é/baselines/test_é.json")
    repo.commit("Wider é")

    def answers():
        commands = [["diff", "HEAD~"], ["log"]]
        return [repo.torchmem(*words, folder="sub é") for words in commands]

    def files():
        return {
            p: (p.read_bytes(), p.stat().st_mtime_ns) for p in repo.path.rglob("*") if p.is_file()
        }

    expected = answers()
    settings = (
        "color.ui=always core.abbrev=20 core.quotePath=true diff.relative=true log.follow=true"
    )
    settings += " log.date=relative log.showSignature=true i18n.logOutputEncoding=UTF-16"
    for setting in settings.split():
        repo.git("config", *setting.split("="))
    monkeypatch.setenv("GIT_GLOB_PATHSPECS", "1")
    monkeypatch.setenv("GIT_DIR", str(repo.path / ".git"))  # As in a hook.
    before = files()
    assert (answers(), files()) == (expected, before)
    assert "Wider é" in expected[1].stdout


def test_a_repository_with_sha256(repo):
    repo.git("init", "--quiet", "--object-format=sha256", "../other")
    repo.path = repo.path.with_name("other")
    regress(repo)
    assert repo.statuses() == REGRESSED


@pytest.mark.parametrize("words", [["diff", "HEAD~"], ["log", "--report=log.html"]])
def test_neither_torch_nor_pytest_is_imported_and_any_locale_prints(repo, monkeypatch, words):
    regress(repo, "baselines/test_é.json")
    repo.commit()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-X", "importtime", "-m", "pytest_torchmem", *words]
    done = subprocess.run(command, cwd=repo.path, capture_output=True, encoding="utf-8")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("click" in imported, imported & {"torch", "pytest", "_pytest"}) == (True, set())
    assert "test_é.py::test_a" in done.stdout
