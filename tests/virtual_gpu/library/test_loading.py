"""Which devices a process sees, and that none of them is real."""

import subprocess

import pytest

from tests.virtual_gpu.library.processes import output_of, run_on_gpu, start

pytestmark = pytest.mark.cuda
DRIVER_FILES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")


@pytest.fixture
def installed_driver(tmp_path):
    """Libraries with the names of a real driver's, which leave a file when they are loaded."""
    source = tmp_path / "driver.c"
    source.write_text(
        "#include <stdio.h>\n__attribute__((constructor)) static void loaded(void) "
        f'{{ fclose(fopen("{tmp_path}/touched", "w")); }}'
    )
    for name in DRIVER_FILES:
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", source, "-o", tmp_path / name]
        subprocess.run(command, check=True)
    return tmp_path


def test_the_devices_are_virtual_where_a_driver_is_installed(installed_driver):
    run_on_gpu(
        f"""
        import pynvml, torch, torch.cuda.comm
        for name in {DRIVER_FILES}:
            ctypes.CDLL(name)
        assert torch.cuda.device_count() == 2
        found = torch.cuda.get_device_properties(1)
        assert (found.name, found.total_memory) == ("Test GPU", TOTAL)
        assert (found.major, found.minor, found.multi_processor_count) == (8, 6, 108)
        assert found.max_threads_per_multi_processor == 1536

        large = torch.empty(GIB, dtype=torch.uint8, device="cuda:1")
        assert torch.cuda.mem_get_info(0) == (TOTAL - CONTEXT, TOTAL)
        assert torch.cuda.mem_get_info(1) == (TOTAL - CONTEXT - GIB, TOTAL)
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{{found.uuid}}")
        (process,) = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        assert (process.pid, process.usedGpuMemory) == (os.getpid(), CONTEXT + GIB)
        assert pynvml.nvmlDeviceGetMemoryInfo(handle).used == CONTEXT + GIB

        first = torch.tensor([1.0, 2.0]).cuda()
        assert first.to("cuda:1").tolist() == [1, 2]
        copies = torch.cuda.comm.broadcast(first, [0, 1])
        assert torch.cuda.comm.reduce_add(copies).tolist() == [2, 4]
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            torch.empty(1, device="cuda:2")
        """,
        capability=(8, 6),
        count=2,
        LD_LIBRARY_PATH=installed_driver,
        CUDA_VISIBLE_DEVICES="7",
    )
    assert not (installed_driver / "touched").exists()


def test_it_is_too_late_once_the_real_driver_is_loaded(installed_driver):
    source = """
        ctypes.CDLL("libnvidia-ml.so.1")
        with pytest.raises(MeasurementError, match="real libnvidia-ml.so.1 is already loaded"):
            load(DeviceProperties("Test GPU", TOTAL, CONTEXT, (8, 0), 108))
        """
    output_of(start(source, LD_LIBRARY_PATH=installed_driver))
    assert (installed_driver / "touched").exists()


@pytest.mark.parametrize(
    ("visible", "indices"), [("", []), ("2,0", [2, 0]), ("1,9,0", [1]), ("GPU-03", [3])]
)
def test_the_program_may_choose_among_the_virtual_devices(visible, indices):
    printed = run_on_gpu(
        f"""
        os.environ["CUDA_VISIBLE_DEVICES"] = {visible!r}
        driver, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), (ctypes.c_byte * 16)()
        driver.cuDeviceGetCount(ctypes.byref(count))
        print([driver.cuDeviceGetUuid_v2(uuid, one) or uuid[0] for one in range(count.value)])
        """,
        count=4,
    )
    assert printed == str(indices)
