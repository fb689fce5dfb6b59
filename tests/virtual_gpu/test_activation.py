"""Starting the virtual GPU, in processes that begin without one."""

import pytest

from pytest_torchmem import MeasurementError, use_virtual_gpu
from pytest_torchmem.virtual_gpu.settings import ENVIRONMENT_VARIABLE
from tests.plugin.project import Project, prose_of

pytestmark = pytest.mark.cuda


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.delenv(ENVIRONMENT_VARIABLE)
    return Project(pytester, monkeypatch)


def run_script(project, source):
    result = project.pytester.runpython(project.file("script.py", source))
    assert result.ret == 0, result.stderr.str()


def test_a_script_its_children_and_its_first_rank(project):
    run_script(
        project,
        """
        import subprocess, sys
        from pytest_torchmem import Gpu, use_virtual_gpu

        use_virtual_gpu(Gpu("mine", "48 GiB", (8, 9), multiprocessors=100), world_size=4)
        assert "torch" not in sys.modules
        import torch
        from pytest_torchmem import measure

        found = torch.cuda.get_device_properties(3)
        assert (found.name, found.total_memory) == ("mine", 48 << 30)
        assert found.multi_processor_count == 100
        torch.distributed.init_process_group("nccl")
        model = torch.nn.Linear(64, 64, bias=False).cuda()
        model = torch.nn.parallel.DistributedDataParallel(model)
        with measure() as step:
            model(torch.ones(8, 64, device="cuda")).sum().backward()
        assert (torch.distributed.get_world_size(), step.communication) == (4, 64 * 64 * 4), step
        child = "import torch; assert torch.arange(4, device='cuda:3').sum().item() == 6"
        subprocess.run([sys.executable, "-c", child], check=True)
        """,
    )


@pytest.mark.sweep
def test_a_device_mesh_starts_the_process_group(project):
    run_script(
        project,
        """
        from pytest_torchmem import use_virtual_gpu

        use_virtual_gpu("h100", world_size=16)
        import torch
        from torch.distributed.device_mesh import init_device_mesh

        group = init_device_mesh("cuda", (8, 2), mesh_dim_names=("data", "tensor"))["data"]
        total = torch.ones(1, device="cuda")
        torch.distributed.all_reduce(total, group=group.get_group())
        assert total.item() == 8
        """,
    )


@pytest.mark.sweep
def test_another_plugin_imports_torch_first_and_xdist_spreads_the_tests(project):
    project.file("eager.py", "import torch")
    project.file("pytest.ini", "[pytest]\ntorchmem_gpu = 2x NVIDIA GeForce RTX 4090")
    project.write("""
        @pytest.mark.torchmem
        def test_a():
            assert torch.cuda.get_device_name(1) == "NVIDIA GeForce RTX 4090"
            assert torch.cuda.mem_get_info() == ((24085 - 470) * 2**20, 24085 * 2**20)
            torch.empty(2**20, device="cuda")
    """)
    result = project.pytester.runpytest_subprocess("-peager", "-pxdist", "-n1", "--torchmem-update")
    result.assert_outcomes(passed=1)
    assert "torchmem: 2 virtual rtx-4090" in prose_of(result)
    figures = project.tests()["test_a"]["step"]["virtual:rtx-4090"]["figures"]
    assert (figures["peak"], figures["reserved"]) == (4 * 2**20, 20 * 2**20)


@pytest.mark.sweep
def test_the_value_limit_can_be_raised(project):
    project.write("""
        def test_a():
            assert torch.arange(2**21, device="cuda").float().max().item() == 2**21 - 1
    """)
    flags = "--torchmem-gpu=t4", "--torchmem-value-limit=8 MiB", "--torchmem-notes=error:all"
    project.pytester.runpytest_subprocess(*flags).assert_outcomes(passed=1)


def test_after_torch_is_too_late(project):
    run_script(
        project,
        """
        import sys, types, pytest
        from pytest_torchmem import MeasurementError, use_virtual_gpu

        sys.modules["torch"] = types.ModuleType("torch")
        with pytest.raises(MeasurementError, match="before `import torch`"):
            use_virtual_gpu("t4")
        assert pytest.main(["--torchmem-gpu=t4"]) == pytest.ExitCode.USAGE_ERROR
        """,
    )


def test_a_process_keeps_its_first_gpu():
    use_virtual_gpu("A100 80GB")
    with pytest.raises(MeasurementError, match="already has a virtual a100-80gb"):
        use_virtual_gpu("t4")


@pytest.mark.parametrize("gpu", [pytest.param("v100-16gb", marks=pytest.mark.sweep), "rtx-4090"])
def test_scans_and_sorts_run_on_a_gpu_that_torch_has_no_kernels_of_its_own_for(project, gpu):
    run_script(
        project,
        f"""
        import pytest_torchmem

        pytest_torchmem.use_virtual_gpu("{gpu}")
        import torch

        assert torch.ones(3, device="cuda").cumsum(0).tolist() == [1, 2, 3]
        torch.rand(2**20, device="cuda").sort()
        """,
    )
