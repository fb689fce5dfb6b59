"""What ``--torchmem-gpu`` says when there can be no virtual GPU. tests/virtual_gpu has the rest."""

import pytest
import torch

from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings
from tests.plugin.project import prose_of


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--torchmem-gpu=h10-80gb"], "--torchmem-gpu: there is no GPU named 'h10-80gb'. Did you"),
        (["--torchmem-gpu=a100"], "ambiguous: say 'a100-40gb' or 'a100-80gb'"),
        (["--torchmem-gpu=cuda"], "'cuda' has no size"),
        (["-o", "torchmem_gpu=cpu"], "torchmem_gpu: 'cpu' has no size"),
        (["--torchmem-gpu=t4", "--torchmem-value-limit=1,5 MB"], "'1,5 MB' is ambiguous"),
        (["--torchmem-world-size=2"], "--torchmem-world-size needs --torchmem-gpu"),
        (["-o", "torchmem_world_size=2"], "torchmem_world_size needs --torchmem-gpu"),
        (["--torchmem-gpu=t4", "--torchmem-world-size=0"], "'0' is not a whole number of ranks"),
        (["--torchmem-gpu=t4", "-o", "torchmem_world_size=two"], "torchmem_world_size: 'two' is"),
    ],
)
def test_a_mistake_is_a_usage_error(project, flags, message):
    result = project.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in prose_of(result)


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs the CPU build of torch")
def test_the_cpu_build_of_torch_is_named_and_simulate_is_offered(project):
    result = project.run("--torchmem-gpu=t4")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "needs torch's CUDA 12 or CUDA 13 build" in prose_of(result)
    assert "simulate" in prose_of(result)


def test_none_switches_the_ini_option_off_and_help_needs_no_gpu(project):
    project.file("pytest.ini", "[pytest]\ntorchmem_gpu = no such GPU\ntorchmem_world_size = 2")
    project.write("def test_a(): pass")
    project.run("--torchmem-gpu=None").assert_outcomes(passed=1)
    assert "--torchmem-gpu=NAME" in prose_of(project.run("--help"))


def test_the_command_to_update_a_played_rank_needs_no_torchrun(project, monkeypatch):
    for name, value in VirtualGpuSettings.parse("t4", 2).torchrun_variables().items():
        monkeypatch.setenv(name, value)
    project.write("@pytest.mark.torchmem\ndef test_a(): torch.ones(8)")
    result = project.run("--torchmem-strict", "--torchmem-world-size=none")
    result.assert_outcomes(failed=1)
    assert "--torchmem-world-size=none" in prose_of(result)
    assert "torchrun --" not in prose_of(result)
