"""``--torchmem-notes`` and ``torchmem_notes``."""

import json

import pytest

from tests.plugin.project import failed_tests, prose_of, summary_of

SUITE = """
    def test_fft(torchmem):
        with torchmem.measure():
            torch.fft.fft(torch.ones(8))

    @pytest.mark.torchmem
    def test_meta():
        torch.nn.Linear(2, 2, device="meta")(torch.ones(2, device="meta"))

    @pytest.mark.torchmem
    def test_exact():
        allocate()

    def test_unmarked():
        torch.fft.fft(torch.ones(8))
"""
BOTH = {"test_fft", "test_meta"}


@pytest.mark.parametrize(
    ("values", "failed"),
    [
        ([], set()),
        (["error:uncounted-flops"], {"test_fft"}),
        (["error:all"], BOTH),
        (["error:all,ignore:meta-tensors"], {"test_fft"}),
        (["error:all", "default:uncounted-flops"], {"test_meta"}),
        (["ignore:meta-tensors error:all"], BOTH),
        (["error:meta-tensors", "ignore:all"], set()),
        ([" ERROR : Meta_Tensors ; "], {"test_meta"}),
    ],
)
def test_the_last_match_wins_with_no_other_flag(project, values, failed):
    project.write(SUITE)
    result = project.run(*(f"--torchmem-notes={value}" for value in values))
    result.assert_outcomes(passed=4 - len(failed), failed=len(failed))
    assert failed_tests(result) == failed


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\r\ntorchmem_notes =\r\n  error:all\r\n  ignore:meta-tensors"),
        ("pytest.ini", "[pytest]\ntorchmem_notes = error:all, ignore:meta-tensors"),
        ("pyproject.toml", '[tool.pytest.ini_options]\ntorchmem_notes = "error:uncounted-flops"'),
        ("pyproject.toml", '[tool.pytest.ini_options]\ntorchmem_notes = ["error:uncounted-flops"]'),
    ],
)
def test_the_ini_option_comes_before_the_flag(project, name, text):
    (project.path / "pytest.ini").unlink()
    project.file(name, text)
    project.write(SUITE)
    assert failed_tests(project.run()) == {"test_fft"}
    project.run("--torchmem-notes=default:uncounted-flops").assert_outcomes(passed=4)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("error:other-thread", "no note named 'other-thread'. Did you mean 'other-threads'?"),
        ("eror:all", "no action named 'eror'. Did you mean 'error'?"),
        ("cold-compile", "'cold-compile' is not ACTION:CODE"),
        ("error:", "'error:' is not ACTION:CODE"),
    ],
)
@pytest.mark.parametrize("where", ["--torchmem-notes", "torchmem_notes"])
def test_a_mistake_is_a_usage_error(project, where, value, message):
    result = project.run(f"{where}={value}" if where[0] == "-" else f"-o={where}={value}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"{where}: " in prose_of(result)
    assert message in prose_of(result)


def test_an_error_gives_the_note_and_a_flag_that_allows_it(project):
    project.write(SUITE)
    text = prose_of(project.run("--torchmem-notes=error:all", "-k", "fft"))
    assert "the note uncounted-flops is set to be an error: flops leaves out aten::fft_fft" in text
    assert "To allow it, add --torchmem-notes=default:uncounted-flops" in text


def test_a_test_that_a_note_fails_is_not_recorded(project):
    project.write(SUITE)
    result = project.run("--torchmem-all", "--torchmem-update", "--torchmem-notes=error:all")
    assert failed_tests(result) == {*BOTH, "test_unmarked"}
    assert set(project.tests()) == {"test_exact"}


@pytest.mark.parametrize("action", ["default", "ignore"])
def test_all_output_shows_the_code_unless_it_is_ignored(project, action):
    project.write("""
        @pytest.mark.memory_budget(1)
        def test_fft(torchmem):
            with torchmem.measure() as step:
                torch.fft.fft(torch.ones(8))
            assert [note.code for note in step.notes] == ["uncounted-flops"]
    """)
    reports = [f"--torchmem-report=out/r.{suffix}" for suffix in ("md", "html", "json")]
    result = project.run(f"--torchmem-notes={action}:uncounted-flops", *reports)
    shown, files = action == "default", project.files("out")
    assert "peak over budget" in prose_of(result)
    assert prose_of(result).count("register_flops. [uncounted-flops]") >= 2 * shown
    assert ("[uncounted-flops]" in " ".join(summary_of(result))) == shown
    assert ("register_flops" in prose_of(result)) == shown
    assert (
        (b"[uncounted-flops]" in files["r.md"])
        == (b"[uncounted-flops]" in files["r.html"])
        == shown
    )
    (found,) = json.loads(files["r.json"])["measurements"]
    assert (found["note_codes"], len(found["notes"])) == (["uncounted-flops"] * shown, shown)


def test_the_notes_of_the_fixtures_profiles_count_too(project):
    project.write("""
        def test_lines(torchmem):
            with torchmem.profile_lines(include="nothing"):
                allocate()
    """)
    assert "[nothing-traced]" in prose_of(project.run("-rP"))
    assert "No line was traced" not in prose_of(project.run("-rP", "--torchmem-notes=ignore:all"))
    project.run("--torchmem-notes=error:nothing-traced").assert_outcomes(failed=1)


def test_another_environment_as_an_error_is_mended_by_an_update(project):
    project.write(SUITE)
    flags = "-k", "exact", "--torchmem-notes=error:other-environment"
    project.record(*flags)
    recorded = project.files()
    project.edit(lambda tests: tests["test_exact"]["step"]["cpu"]["environment"].update(torch="1"))
    assert "recorded with torch 1;" in prose_of(project.run("--torchmem", *flags))
    project.run("--torchmem", *flags).assert_outcomes(failed=1)
    project.record(*flags)
    assert project.files() == recorded


def test_the_command_that_accepts_a_change_keeps_the_flag(project):
    project.file("pytest.ini", "[pytest]\ntorchmem_notes = error:all")
    project.write("""
        @pytest.mark.torchmem
        def test_a():
            allocate(), torch.fft.fft(torch.ones(8))
    """)
    project.record("--torchmem-notes=ignore:all")
    project.follow_advice(
        project.run("--torchmem", "--torchmem-notes=ignore:all", kib=200), kib=200
    )
    assert project.peaks()["test_a"] > 200
