"""``--torchmem-report``."""

import json

import pytest

from pytest_torchmem.gpus import find_gpu
from tests.plugin.project import measured, prose_of

NAMES = ("r.md", "r.json", "r.html")


def flags(folder):
    return [f"--torchmem-report={folder}/{name}" for name in NAMES]


def test_it_implies_comparing_and_is_written_when_tests_fail(project):
    project.write(measured("test_a") + "@pytest.mark.torchmem\ndef test_b(): allocate(7)")
    project.record()
    result = project.run(*flags("new/out"), "--torchmem-report=UPPER.Md", kib=200)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["1 regressed, 1 unchanged", "wrote a report to new/out/r.md"])
    files = project.files("new/out")
    assert files["r.md"].startswith(b"## torchmem: 1 regressed, 1 unchanged\n")
    assert files["r.md"] == (project.path / "UPPER.Md").read_bytes()
    assert b"peak 200.0 KiB</text>" in files["r.html"]

    report = json.loads(files["r.json"])
    assert (report["torchmem_report"], report["passed"], report["failed_tests"]) == (1, False, 1)
    worse, same = report["measurements"]
    assert (worse["test"], worse["passed"]) == ("test_net.py::test_a", False)
    assert worse["headroom"] is None
    assert (same["status"], same["passed"], same["changes"]) == ("unchanged", True, {})
    assert worse["findings"] == [
        {
            "status": "regressed",
            "figure": "peak",
            "expected": 102_400,
            "now": 204_800,
            "tolerance": "1%",
        }
    ]
    (line,) = worse["largest"]["peak"]["lines"]
    assert (line["amount"], line["filename"], line["lineno"]) == (200 * 1024, "test_net.py", 6)
    assert line["text"].startswith("return torch.empty(")


def test_a_simulation_is_drawn_and_called_predicted(project):
    project.write("""
        def test_a(torchmem):
            with torchmem.simulate("a100-80gb"), torchmem.measure():
                allocate(3 * 2**20)
    """)
    project.run(*flags("out")).assert_outcomes(passed=1)
    files = project.files("out")
    (found,) = json.loads(files["r.json"])["measurements"]
    assert (found["device"], found["predicted"]) == ("simulated:a100-80gb", True)
    assert found["headroom"] == find_gpu("a100-80gb").usable - 3 * 2**30
    assert b"on `simulated:a100-80gb` | peak (predicted) |" in files["r.md"]
    assert b"peak 3.0 GiB</text>" in files["r.html"]
    assert b"memory (predicted) over the step" in files["r.html"]


def test_xdist_writes_the_same_bytes_from_a_controller_without_torch(project):
    project.write("""
        @pytest.mark.parametrize("n", [3, 1, 2])
        def test_step(torchmem, n):
            model = torch.nn.Linear(int(os.environ["KIB"]) * n, 8)
            with torchmem.measure(model):
                model(torch.ones(4, model.in_features)).sum().backward()
    """)
    project.record()
    project.run(*flags("serial"), kib=200).assert_outcomes(failed=3)
    project.file(
        "conftest.py",
        """
        import sys

        def pytest_unconfigure(config):
            role = "worker" if hasattr(config, "workerinput") else "controller"
            loaded = {"torch", "pytest_torchmem.reports.chart"} & set(sys.modules)
            with open(role, "w") as file:
                file.write(" ".join(loaded))
        """,
    )
    result = project.pytester.runpytest_subprocess("-p", "xdist", "-n1", *flags("spread"))
    result.assert_outcomes(failed=3)
    assert project.files("spread") == project.files("serial")
    assert project.files("spread")["r.html"].count(b"<svg") == 3
    assert (project.path / "worker").read_text() == "torch"
    assert (project.path / "controller").read_text() == "pytest_torchmem.reports.chart"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("r.txt", "'r.txt' names no format. End it in .md, .json or .html."),
        ("", "'' names no format."),
        ("folder.md", "cannot write folder.md: Is a directory."),
        ("test_net.py/out/r.md", "cannot write test_net.py/out/r.md: test_net.py is not a dir"),
        ("x" * 300 + ".md", "File name too long."),
        ("baselines/test_net.json", "is in the baseline directory"),
    ],
    ids=["suffix", "empty", "directory", "under a file", "too long", "baseline"],
)
def test_a_bad_path_stops_the_run_before_any_test(project, path, message):
    project.write(measured("test_a"))
    (project.path / "folder.md").mkdir()
    result = project.run(f"--torchmem-report={path}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in prose_of(result)


@pytest.mark.parametrize("quiet", [[], ["--no-summary"]])
def test_a_path_that_goes_bad_fails_the_run_and_spares_the_others(project, quiet):
    project.write("def test_a(): os.makedirs('out/r.md')")
    result = project.run(*flags("out"), *quiet)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert "--torchmem-report: cannot write out/r.md: Is a directory." in prose_of(result)
    assert list(project.files("out")) == ["r.html", "r.json"]


def test_paths_start_at_the_working_directory_whatever_tests_do_to_it(project, monkeypatch):
    project.write("def test_a(): os.chdir('..')", "sub/test_net.py")
    monkeypatch.chdir(project.path / "sub")
    project.run(*flags("out")).assert_outcomes(passed=1)
    assert sorted(project.files("sub/out")) == sorted(NAMES)


def test_a_dry_run_writes_nothing(project):
    project.write(measured("test_a"))
    assert project.run("--collect-only", *flags("out")).ret == 0
    assert not (project.path / "out").exists()


@pytest.mark.parametrize(
    ("source", "warning"),
    [
        ("def test_b(): assert allocate() is None", "1 failed test is not listed"),
        ("import no_such_module", "1 failed test is not listed"),
        ("def test_b(): pytest.exit('enough')", "The run failed or was cut short"),
    ],
)
def test_a_run_that_failed_otherwise_does_not_read_as_good_news(project, source, warning):
    project.write(measured("test_a") + source)
    project.run(*flags("out"))
    files = project.files("out")
    assert warning in files["r.md"].decode()
    assert warning in files["r.html"].decode()
    assert json.loads(files["r.json"])["passed"] is False


def test_stale_baselines_and_errors_of_the_run_are_reported(project):
    project.write(measured("test_a", "test_gone"))
    project.record()
    project.write(measured("test_a") + "def test_gone(): ...")
    project.run("--torchmem-strict", *flags("out"))
    files = project.files("out")
    report = json.loads(files["r.json"])
    assert report["errors"] == ["--torchmem-strict: there are stale baselines."]
    stale = {"file": "test_net.json", "test": "test_gone", "name": "step", "device": "cpu"}
    assert (report["passed"], report["stale"]) == (False, [stale])
    assert all(b"test_net.json: test_gone on cpu" in files[name] for name in ("r.md", "r.html"))


def test_figures_that_vary_between_runs_appear_only_with_a_budget(project):
    project.write(measured("test_a") + "@pytest.mark.memory_budget(rss='9 GiB')\ndef test_b(): ...")
    project.run(*flags("out"))
    found = json.loads(project.files("out")["r.json"])["measurements"]
    assert ["rss" in one["figures"] for one in found] == [False, True]
    assert [one["budgets"] for one in found] == [{}, {"rss": 9 * 2**30}]


@pytest.mark.parametrize(("name", "moments"), [("r.html", 3), ("r.md", 0), ("r.json", 0)])
def test_only_html_has_timelines_kept(project, name, moments):
    project.write(f"""
        from pytest_torchmem.measurement import timeline_of

        def test_a(torchmem):
            with torchmem.measure() as step:
                allocate()
            assert len(timeline_of(step)) == {moments}
    """)
    project.run(f"--torchmem-report={name}").assert_outcomes(passed=1)


def test_a_run_without_reports_loads_none_of_their_code(project):
    project.file(
        "test_light.py",
        """
        import sys

        def test_light():
            ours = ["plugin.report_files", "reports.contents", "analysis.memory.timeline"]
            assert not {"jinja2", *(f"pytest_torchmem.{name}" for name in ours)} & set(sys.modules)
        """,
    )
    project.pytester.runpytest_subprocess("--torchmem").assert_outcomes(passed=1)


def test_ranks_do_not_overwrite_each_others_reports(project, monkeypatch):
    project.write("def test_a(): pass")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        project.run("--torchmem-report=out/r.md")
    assert list(project.files("out")) == ["r-rank1.md", "r.md"]
