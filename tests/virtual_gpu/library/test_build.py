"""Building the stand-in, and what is said when it cannot be built."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_torchmem import MeasurementError
from pytest_torchmem.virtual_gpu.build import DRIVER, build_libraries
from pytest_torchmem.virtual_gpu.elf import exported_functions
from pytest_torchmem.virtual_gpu.stub_rules import LIBRARIES
from tests.virtual_gpu.library.processes import output_of, start

BUILD = """
from pytest_torchmem.virtual_gpu.build import build_libraries
try:
    print(build_libraries())
except MeasurementError as error:
    print(error)
"""
HEADERS = [name for library in LIBRARIES for name in library.headers]


def test_it_needs_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(MeasurementError, match=r"needs Linux, and this is darwin.*simulate"):
        build_libraries()


@pytest.mark.skipif(sys.platform != "linux", reason="the first thing that it asks for")
@pytest.mark.parametrize(
    ("cuda", "headers", "variables", "expected"),
    [
        (None, HEADERS, {}, "the torch in this environment has no CUDA"),
        ("11.8", HEADERS, {}, "is built for CUDA 11"),
        ("13.0", HEADERS[1:], {}, "needs cuda.h, from the nvidia-* packages"),
        ("13.0", HEADERS, {"CC": "no-such-cc -O2"}, "`no-such-cc` was not found"),
        ("13.0", HEADERS, {"CC": "false"}, "needs a working C compiler"),
        ("13.0", HEADERS, {"XDG_CACHE_HOME": __file__}, "needs a cache that it can write to"),
    ],
)
def test_one_message_says_what_is_missing(tmp_path, cuda, headers, variables, expected):
    files = ["torch/__init__.py", "nvidia/__init__.py"]
    for name in files + [f"nvidia/cu13/include/{header}" for header in headers]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "torch/version.py").write_text(f"cuda: Optional[str] = {cuda!r}\n")
    source = f"sys.path.insert(0, {str(tmp_path)!r})\n{BUILD}"
    message = output_of(start(source, **{"XDG_CACHE_HOME": tmp_path} | variables))
    assert expected in message
    assert "simulate" in message
    assert not list(tmp_path.glob("pytest-torchmem/*/*"))


@pytest.mark.cuda
def test_concurrent_starts_build_once(tmp_path):
    compiler, log = tmp_path / "logging cc", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    variables = {"XDG_CACHE_HOME": tmp_path / "a cache", "CC": f"'{compiler}'"}
    (folder,) = {output_of(one) for one in [start(BUILD, **variables) for _ in range(3)]}
    assert Path(folder, DRIVER).is_file()
    (link,) = [line for line in log.read_text().splitlines() if "runtime.c" in line]
    assert "-Wall -Wextra -Werror" in link
    assert output_of(start(BUILD, **variables | {"CC": "false"})) == folder


@pytest.mark.cuda
def test_it_defines_every_cuda_function_that_torch_calls():
    libraries = Path(find_spec("torch").origin).parent.glob("lib/*.so")
    imports = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    called = set(re.findall(r" U (_*(?:cu|nccl|nvrtc)[a-z]*[A-Z]\w+)", imports))
    assert {"cudaMalloc", "cudnnBackendExecute", "ncclAllReduce"} <= called
    assert called - set(exported_functions(build_libraries() / DRIVER)) == set()
