"""Runs the examples of the README and the manual, each page in an empty directory of its own.

- A block whose first line is a comment with a file name, such as ``# test_net.py``, is that file.
- Any other ``python`` block is run, in a namespace that the page's blocks share. A ``text`` block
  right after it is what it prints.
- A ``console`` block holds ``$ pytest ...`` and ``$ torchmem ...`` commands, each with its output.
  ``$ git ...`` and ``$ echo ...`` go to a shell, without this machine's configuration of git.
- A block that starts a virtual GPU runs in a new process, and only with the CUDA build of torch.
- In printed text, spacing is free, lines may be left out, and ``...`` stands for anything.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_torchmem
from pytest_torchmem.figures import FIGURES
from pytest_torchmem.notes import NOTES
from pytest_torchmem.virtual_gpu.settings import ENVIRONMENT_VARIABLE
from tests.support.programs import torchmem
from tests.support.ranks import LOOPBACK
from tests.support.repositories import isolate_git
from tests.test_public_api import FUNCTIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
FILE_NAME = re.compile(r"# ([\w/.]+\.\w+)\n")
STARTS_A_GPU = {"console": r"--torchmem-gpu|\$ torchmem (run|fit)", "python": r"use_virtual_gpu\("}


@pytest.fixture(autouse=True)
def git_for_examples(monkeypatch, tmp_path_factory):
    isolate_git(monkeypatch, tmp_path_factory.getbasetemp())
    # git finds the merge driver there.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def assert_printed(expected, printed):
    rest = iter(" ".join(line.split()) for line in printed.splitlines())
    for line in filter(str.strip, expected.splitlines()):
        pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("..."))
        found = not pattern.strip(".*") or any(re.fullmatch(pattern, other) for other in rest)
        assert found, f"{line!r} is not in:\n{printed}"


def run_commands(session, run_pytest):
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.M):
        words = shlex.split(command)
        if words[0] in ("git", "echo"):
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert_printed(expected, f"{done.stderr}\n{done.stdout}")
            assert done.returncode == ("CONFLICT" in expected), command
            continue
        if words[0] == "torchmem":
            ran = torchmem(Path.cwd(), *words[1:])
            assert_printed(expected, f"{ran.stderr}\n{ran.stdout}")
            assert ran.status == bool(re.search(r"\.py does not fit", expected)), command
            continue
        with pytest.MonkeyPatch.context() as patch:
            while words[0] != "pytest":
                patch.setenv(*words.pop(0).split("="))
            patch.setenv("COLUMNS", "80")
            patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
            # A file that a page rewrites within a second would be read from stale bytecode.
            patch.setattr("sys.dont_write_bytecode", True)
            result = run_pytest(*words[1:])
        assert_printed(expected, result.stdout.str() + "\n" + result.stderr.str())
        assert (result.ret == 0) == (not re.search(r"\d+ (failed|error)|ERROR", expected)), command


def prepare(page, pytester):
    text = page.read_text(encoding="utf-8")
    if "pytest examples" in text or "examples/train.py" in text:
        for folder in ("examples", "baselines"):
            shutil.copytree(ROOT / folder, pytester.path / folder)
        pytester.makeini("[pytest]")
    return BLOCK.findall(text)


def write_if_file(body, pytester):
    if name := FILE_NAME.match(body):
        (pytester.path / name[1]).parent.mkdir(parents=True, exist_ok=True)
        (pytester.path / name[1]).write_text(body, encoding="utf-8")
    return bool(name)


def needs_virtual_gpu(language, body):
    return language in STARTS_A_GPU and re.search(STARTS_A_GPU[language], body)


GPU_PAGES = [
    page
    for page in PAGES
    if any(needs_virtual_gpu(*block) for block in BLOCK.findall(page.read_text(encoding="utf-8")))
]


@pytest.mark.cuda(virtual=True)
@pytest.mark.parametrize("page", GPU_PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_virtual_gpu(page, pytester, monkeypatch):
    monkeypatch.delenv(ENVIRONMENT_VARIABLE)
    printed, ran = None, False
    for language, body in prepare(page, pytester):
        last_printed, printed = printed, None
        if language == "text" and last_printed is not None:
            assert_printed(body, last_printed)
        if write_if_file(body, pytester) or not needs_virtual_gpu(language, body):
            continue
        ran = True
        if language == "console":
            run_commands(body, pytester.runpytest_subprocess)
        else:
            result = pytester.runpython_c(body)
            assert result.ret == 0
            printed = result.stdout.str()
    assert ran


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_says(page, pytester, capsys):
    namespace, printed = {}, None
    for number, (language, body) in enumerate(prepare(page, pytester)):
        last_printed, printed = printed, None
        if write_if_file(body, pytester) or needs_virtual_gpu(language, body):
            continue
        if language == "python":
            assert "def test_" not in body, "a test needs a file name and a command that runs it"
            script = pytester.path / f"example_{number}.py"
            script.write_text(body, encoding="utf-8")
            capsys.readouterr()
            namespace = runpy.run_path(str(script), namespace, "__main__")
            printed = capsys.readouterr().out
        elif language == "text" and last_printed is not None:
            assert_printed(body, last_printed)
        elif language == "console":
            run_commands(body, pytester.runpytest)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def first_column(page, header):
    """The names in code at the start of each row of the page's tables with this header."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    tables = re.findall(rf"^\| (?:{header}) \|.*\n(?:\|.*\n)+", text, re.M)
    return re.findall(r"^\| \[?`(.*?)`", "".join(tables), re.M)


def test_every_note_has_a_row():
    assert first_column("notes.md", "Code") == list(NOTES)


def test_every_figure_has_a_row():
    assert first_column("measuring.md", "Figure") == list(FIGURES)


def test_the_api_reference_has_every_name_and_signature():
    functions = [name + arguments for name, arguments in FUNCTIONS.items()]
    assert sorted(first_column("api.md", "Function")) == sorted(functions)
    classes = first_column("api.md", "Class|Exception")
    assert sorted([*classes, *FUNCTIONS]) == sorted(pytest_torchmem.__all__)
