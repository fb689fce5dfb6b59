"""Whose a file is does not depend on the names of its folders."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch

from pytest_torchmem import measure, simulate
from pytest_torchmem.source_files import is_installed, is_standard_library

SCRIPT = """\
from torch import cuda, ones

def step():
    return cuda.is_available(), ones(1024)
"""


@pytest.mark.parametrize("folder", ["my-packages", "site-packages", "importlib_tools"])
def test_a_project_in_any_folder_sees_the_gpu_and_has_its_lines_named(folder, tmp_path):
    (script := tmp_path / folder / "train.py").parent.mkdir()
    script.write_text(SCRIPT)
    step = runpy.run_path(str(script), run_name="namedtuple_tools")["step"]
    with simulate(), measure() as found:
        assert step()[0]
    assert found.sources["peak"][0].filename == str(script)


def test_the_standard_library_and_installed_files_by_any_path(tmp_path):
    (tmp_path / "python").symlink_to(Path(copy.__file__).parent)
    (tmp_path / "libraries").symlink_to(Path(torch.__file__).parents[1])
    for file in (copy.__file__, str(tmp_path / "python/copy.py")):
        assert (is_standard_library(file), is_installed(file)) == (True, False)
    for file in (torch.__file__, str(tmp_path / "libraries/torch/__init__.py")):
        assert (is_standard_library(file), is_installed(file)) == (False, True)


def test_only_what_an_installer_put_in_a_folder_of_the_path_is_installed(tmp_path, monkeypatch):
    (record := tmp_path / "library-1.0.dist-info/RECORD").parent.mkdir()
    record.write_text("library/__init__.py,,\nsingle.py,,\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    files = ["library/models/net.py", "single.py", "train.py", "mine/library/net.py"]
    assert [is_installed(str(tmp_path / file)) for file in files] == [True, True, False, False]
