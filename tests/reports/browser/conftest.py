"""Real reports, and a real browser to open them in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from pytest_torchmem.reports.html_report import render
from tests.plugin.project import ROOT
from tests.reports.browser.made_up import made_up_reports

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="session")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("there is no chromium on PATH. On Debian: apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="session")
def reports(tmp_path_factory):
    """A folder with first.html and failures.html, of suite.py, and with the made-up reports."""
    folder = tmp_path_factory.mktemp("reports")
    shutil.copy(Path(__file__).with_name("suite.py"), folder / "test_suite.py")
    command = [sys.executable, "-m", "pytest", "-p", "torchmem", "--tb=no"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for bad, options, outcome in [
        ("", ["--torchmem-report=first.html", "--torchmem-update"], " 20 passed"),
        ("1", ["--torchmem-report=failures.html"], " 12 failed, 8 passed"),
    ]:
        variables = environment | {"BAD": bad}
        ran = subprocess.run([*command, *options], cwd=folder, env=variables, capture_output=True)
        assert outcome in ran.stdout.decode(), ran.stdout.decode() + ran.stderr.decode()
    for name, report in made_up_reports().items():
        (folder / f"{name}.html").write_text(render(report), encoding="utf-8")
    return folder


@pytest.fixture
def open_report(browser, reports):
    pages, problems = [], []

    def open_report(name, width=1280, scheme="light", *, unfold=False):
        url = (reports / f"{name}.html").as_uri()
        page = browser.new_page(viewport={"width": width, "height": 1000}, color_scheme=scheme)
        pages.append(page)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == url or problems.append(request.url))
        page.goto(url)
        if unfold:
            page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        page.evaluate(Path(__file__).with_name("geometry.js").read_text(encoding="utf-8"))
        return page

    yield open_report
    for page in pages:
        page.close()
    assert problems == []
