"""The workflow in docs/ci.md is no console block, so tests/test_docs.py does not run it."""

import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.plugin.project import ROOT, Project, measured
from tests.support.repositories import Repo

PAGE = (ROOT / "docs" / "ci.md").read_text(encoding="utf-8")
WORKFLOW, *MORE_STEPS = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
JOB = yaml.safe_load(WORKFLOW)["jobs"]["torchmem"]


@pytest.mark.parametrize(("kib", "status", "change"), [(141, 0, "+41.0%"), (200, 1, "+100.0%")])
def test_a_pull_request_shows_what_it_accepted_and_fails_on_more(
    pytester, monkeypatch, kib, status, change
):
    checkout, *_, check, show, upload = JOB["steps"]
    project, repo = Project(pytester, monkeypatch), Repo(pytester.path, monkeypatch)
    project.write(measured("test_a"))
    for accepted in (100, 141):
        project.record(kib=accepted)
        repo.commit()
    branch = "a;b$(c)'d"
    repo.git("update-ref", f"refs/remotes/origin/{branch}", "HEAD~")
    (base,) = re.findall(r"format\('(.*?)', github.base_ref\)", JOB["env"]["BASE"])
    environment = {**os.environ, "BASE": base.format(branch), "GITHUB_STEP_SUMMARY": "summary"}

    def shell(script):
        command = ["sh", "-c", "pytest() { printf '%s\\0' \"$@\"; }; " + script]
        return subprocess.check_output(command, cwd=project.path, env=environment, text=True)

    assert checkout["with"]["fetch-depth"] == 0
    assert project.run(*shell(check["run"]).split("\0")[:-1], kib=kib).ret == status
    shell(show["run"])
    summary = (project.path / "summary").read_text(encoding="utf-8")
    assert summary.startswith("## torchmem: 1 regressed\n")
    assert change in summary
    assert list(project.files(upload["with"]["path"])) == ["torchmem.html", "torchmem.md"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_the_recipes_and_our_own_workflow(tmp_path):
    paths = sorted((ROOT / ".github" / "workflows").glob("*.yml"))
    for number, steps in enumerate(["", *MORE_STEPS]):
        paths.append(path := tmp_path / f"recipe_{number}.yml")
        path.write_text(WORKFLOW + steps, encoding="utf-8")
    done = subprocess.run(["actionlint", *paths], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
