"""Baselines that a run would not find, so that everything would pass as new."""

import pytest

from tests.plugin.project import measured, prose_of


@pytest.mark.parametrize("directory", ["baselines", "kept/here"])
def test_a_subproject_whose_baselines_lie_above_it(project, directory):
    project.file("pytest.ini", f"[pytest]\ntorchmem_baseline_dir = {directory}")
    project.file("pkg_a/pyproject.toml", "[tool.pytest.ini_options]")
    project.write(measured("test_a") + "def test_plain(): pass", "pkg_a/tests/test_net.py")
    project.record()
    result = project.run("pkg_a", "--torchmem", kib=200)
    result.assert_outcomes(failed=1, passed=1)
    assert f"baselines are in {directory}/pkg_a/tests/test_net.json, which" in prose_of(result)
    result = project.run("pkg_a", "--torchmem", "-c", "pytest.ini", kib=200)
    assert "peak regressed: 100.0 KiB -> 200.0 KiB" in prose_of(result)

    project.record("pkg_a", kib=200)
    project.run("pkg_a", "--torchmem", kib=200).assert_outcomes(passed=2)


def test_a_run_from_above_a_subproject_that_has_its_own(project):
    project.file("pkg_a/pytest.ini", "[pytest]")
    project.write(measured("test_a"), "pkg_a/test_net.py")
    project.record("pkg_a")
    result = project.run("--torchmem", kib=200)
    result.assert_outcomes(failed=1)
    assert "baselines are in pkg_a/baselines/test_net.json, which" in prose_of(result)


@pytest.mark.parametrize("flag", ["--torchmem", "--torchmem-update"])
@pytest.mark.parametrize("link", ["up", "up/kept", "up/kept/tests", "up/kept/tests/test_net.json"])
def test_a_link_that_leads_nowhere(project, link, flag):
    project.file("pytest.ini", "[pytest]\ntorchmem_baseline_dir = up/kept")
    project.write(measured("test_a"), "tests/test_net.py")
    (project.path / link).parent.mkdir(parents=True, exist_ok=True)
    (project.path / link).symlink_to("not-mounted")
    result = project.run(flag)
    assert result.ret != 0
    assert f"{link} is a link to not-mounted, which does not exist" in prose_of(result)


def test_a_linked_folder_gates_new_tests_and_is_not_pruned_of_other_projects_files(project):
    project.write(measured("test_a"), "tests/test_net.py")
    theirs = project.write(measured("test_b"), "tests/test_theirs.py")
    project.record()
    theirs.unlink()
    (project.path / "baselines/tests").rename(project.path / "common")
    (project.path / "baselines/tests").symlink_to("../common")
    (project.path / "common/loop").symlink_to(".")
    project.write(measured("test_new"), "test_new.py")
    project.run("--torchmem-prune").assert_outcomes(passed=1, failed=1)
    assert (project.path / "common/test_theirs.json").exists()
