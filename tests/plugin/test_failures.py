"""What a failure says about a real model, and the command that it suggests."""

import pytest

from tests.plugin.project import measured, prose_of, summary_of

MODEL = """
    from torch import nn

    class Head(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.proj = nn.Linear(256, width, bias=False)

        def forward(self, x):
            logits = self.proj(x)
            {extra}
            return logits

    def test_step(torchmem):
        model = nn.Sequential()
        model.add_module("{first}", nn.Identity())
        model.add_module("head", Head({width}))
        batch = torch.ones(64, 256)
        with torchmem.measure(model):
            model(batch).sum().backward()
"""


def write_model(project, width=1024, extra="", first="stem"):
    return project.write(MODEL.format(width=width, extra=extra, first=first))


def test_a_planted_tensor_is_traced_to_its_layer_and_line(project):
    write_model(project)
    project.record()
    source = write_model(project, extra="logits = logits.exp()").read_text(encoding="utf-8")
    line = source[: source.index(".exp()")].count("\n") + 1
    text = prose_of(project.run("--torchmem", "--torchmem-tolerance=0"))
    size = f"{64 * 1024 * 4 / 1024} KiB"
    assert f"head (Head) itself 0 B {size} +{size}" in text
    assert f"aten::exp test_net.py:{line} logits = logits.exp()" in text


def test_edited_layers_are_named(project):
    write_model(project)
    project.record()
    write_model(project, width=4096, first="embed")
    result = project.run("--torchmem", "-v")
    before, after = (f"{256 * width * 4 / 2**20} MiB" for width in (1024, 4096))
    for expected in (
        f"weights regressed: {before} -> {after} (+300.0%, tolerance 1%)",
        f"head.proj (Linear) {before} {after} +3.0 MiB",
        "layer added: embed (Identity)",
        "layer removed: stem (Identity)",
        "layer changed: head.proj (Linear): out_features 1024 -> 4096",
    ):
        assert expected in prose_of(result)
    assert any(line.startswith("- head.proj (Linear)") for line in summary_of(result))


def test_colour_follows_pytest(project):
    project.write(measured("test_a"))
    project.record()
    assert "\x1b[31mtest_a  peak" in project.run("--torchmem", "--color=yes", kib=200).stdout.str()
    assert "\x1b" not in project.run("--torchmem", "--color=no", kib=200).stdout.str()


IDS = ["a b", "it's", '"$(touch ran)"; `touch ran`', "x::y", "a[0]", "../..", "é\n\\", "a@b", ""]


def test_the_suggested_command_works_for_any_parameter_id(project):
    project.write(f"""
        class TestIds:
            @pytest.mark.torchmem
            @pytest.mark.parametrize("text", {IDS!r})
            def test_a(self, text):
                allocate()
    """)
    project.record()
    project.follow_advice(project.run("--torchmem", kib=200), kib=200)
    assert list(project.peaks().values()) == [200] * len(IDS)
    assert list(project.files()) == ["test_net.json"]
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize("folder", ["it's here", "-dash", "@at"])
def test_the_suggested_command_repeats_what_decides_the_outcome(project, folder):
    project.write(measured("test_a"), f"{folder}/test_net.py")
    flags = ["--torchmem-baseline-dir=my baselines", "-o", "torchmem_tolerance=0"]
    project.record(*flags, kib=1000)
    project.follow_advice(project.run("--torchmem", *flags, kib=1001), kib=1001)
    project.run("--torchmem", *flags, kib=1001).assert_outcomes(passed=1)


def test_the_suggested_command_keeps_the_root_of_a_project_with_subprojects(project):
    project.file("sub/pytest.ini", "[pytest]")
    project.write(measured("test_a"), "sub/test_net.py")
    project.record()
    project.follow_advice(project.run("--torchmem", kib=200), kib=200)
    assert project.peaks("sub/test_net.json") == {"test_a": 200}


def test_only_the_path_of_an_installed_file_starts_at_its_package(project):
    for folder in ("our-packages", "lib/site-packages"):
        project.write(measured("test_a"), f"{folder}/test_{folder[:3]}.py")
    project.record()
    result = project.run("--torchmem", kib=200)
    assert "aten::empty our-packages/test_our.py:6" in prose_of(result)
    assert "aten::empty test_lib.py:6" in prose_of(result)


def test_a_test_may_end_in_a_directory_that_is_gone(project):
    project.write("""
        @pytest.mark.memory_budget("1 KiB")
        def test_a(tmp_path, monkeypatch):
            monkeypatch.chdir(tmp_path)
            tmp_path.rmdir()
            allocate()
    """)
    project.run().stdout.fnmatch_lines(["peak over budget: 100.0 KiB > 1.0 KiB*"])


def test_the_suggested_command_works_for_doctests(project):
    example = '>>> import os, torch\n>>> _ = torch.ones(256 * int(os.environ["KIB"]))\n'
    project.file("net.py", f"'''\n{example}'''")
    project.file("guide.md", example)
    flags = ["--torchmem-all", "--doctest-modules", "--doctest-glob=*.md"]
    project.record(*flags)
    project.follow_advice(project.run(*flags, kib=200), kib=200)
    project.run(*flags, kib=200).assert_outcomes(passed=2)


def test_failures_and_reports_say_that_another_torch_recorded_the_baseline(project):
    project.write(measured("test_a"))
    project.record()
    project.edit(lambda tests: tests["test_a"]["step"]["cpu"]["environment"].update(torch="1.0"))
    result = project.run("--torchmem-report=out/r.json", kib=200)
    note = "The baseline was recorded with torch 1.0; this is 2."
    assert note in prose_of(result)
    assert note in project.files("out")["r.json"].decode()
