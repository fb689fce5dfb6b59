"""Baseline files that cannot be read or written."""

import errno
import os

import pytest

from tests.plugin.project import failed_tests, measured, prose_of


@pytest.mark.parametrize("flag", ["--torchmem", "--torchmem-update", "--torchmem-prune"])
def test_a_conflict_fails_the_tests_that_need_the_file_and_is_not_overwritten(project, flag):
    project.write(measured("test_a") + "def test_plain(): pass")
    project.write(measured("test_b"), "test_other.py")
    project.record()
    path = project.path / "baselines/test_net.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\n<<<<<<< HEAD\n", 1))
    before = project.files()
    result = project.run(flag)
    assert failed_tests(result) == {"test_a"}
    assert "test_net.json: line 2: an unresolved merge conflict. Mend the" in prose_of(result)
    assert "pytest_torchmem" not in result.stdout.str()
    assert project.files() == before


def test_strict_does_not_pass_over_a_file_that_no_test_opened(project):
    project.write("def test_plain(): pass")
    project.file("baselines/test_net.json", '{"format_version": 99}')
    result = project.run("--torchmem-strict")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert "Upgrade pytest-torchmem." in prose_of(result)


def test_a_full_disk_fails_the_update_and_keeps_the_old_file(project, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.write(measured("test_a"))
    project.record()
    before = project.files()
    monkeypatch.setattr(os, "fsync", full)
    result = project.run("--torchmem-update", kib=200)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert "wrote 0 baselines" in prose_of(result)
    assert "test_net.json: No space left on device." in prose_of(result)
    assert project.files() == before
