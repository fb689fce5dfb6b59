"""Loads the stand-in for the CUDA libraries, and talks to it."""

import atexit
import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.virtual_gpu import autograd_threads
from pytest_torchmem.virtual_gpu.build import ALIASES, DRIVER, build_libraries
from pytest_torchmem.virtual_gpu.installation import unavailable

# These stand for all the functions of cuDNN that run the operation, forward or backward.
CONVOLUTION = "cuDNN convolution"
ATTENTION = "cuDNN attention"
RNN = "cuDNN RNN"
BATCH_NORM = "cuDNN batch norm"

_INHERITED = "PYTEST_TORCHMEM_VIRTUAL_DEVICES"


@dataclass(frozen=True)
class DeviceProperties:
    """The GPUs that torch is to see, all alike. Sizes are in bytes, for each device."""

    name: str
    total_memory: int
    context_memory: int
    """What a process holds outside torch's allocator."""
    capability: tuple[int, int]
    multiprocessors: int
    count: int = 1


_library: ctypes.CDLL | None = None


def load(properties: DeviceProperties) -> None:
    """Makes the process see virtual GPUs and no real ones. Call it once, before `import torch`."""
    global _library
    folder = build_libraries()
    _check_nothing_real_is_loaded()
    try:
        library = ctypes.CDLL(str(folder / DRIVER), mode=ctypes.RTLD_GLOBAL)
        # The dynamic linker looks for a soname among the loaded libraries first, so from here on
        # nothing that asks for one of NVIDIA's libraries by name gets the real one.
        for alias in (folder / ALIASES).iterdir():
            ctypes.CDLL(str(alias))
    except OSError as error:
        raise unavailable(
            f"could not be loaded ({error}). Delete {folder}, or set XDG_CACHE_HOME to a folder "
            "from which programs may run."
        ) from error
    library.vgpu_take_report.restype = ctypes.c_char_p
    library.vgpu_most_charged.restype = ctypes.c_size_t
    library.vgpu_configure(
        properties.name.encode(),
        ctypes.c_size_t(properties.total_memory),
        ctypes.c_size_t(properties.context_memory),
        *properties.capability,
        properties.multiprocessors,
        properties.count,
    )
    _library = library
    _set_environment(folder)
    atexit.register(autograd_threads.wait_until_idle)


def _set_environment(folder: Path) -> None:
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    # Our NVRTC compiles nothing, and a later run on a real GPU must not find its output on disk.
    os.environ["USE_PYTORCH_KERNEL_CACHE"] = "0"
    # A value from outside chooses among real GPUs. One set since then chooses among virtual ones.
    if _INHERITED not in os.environ:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ[_INHERITED] = "1"


def take_unmodelled_calls() -> list[str]:
    """The calls since the last take, on any thread, whose use of memory is unknown. Each once."""
    if _library is None:
        return []
    return [name.decode() for name in iter(_library.vgpu_take_report, None)]


def set_copy_limit(size: int) -> None:
    """Drops each memcpy and memset of more than `size` bytes, which would cost host memory."""
    _loaded().vgpu_set_copy_limit(ctypes.c_size_t(size))


def set_kernel_version(version: int) -> None:
    """The architecture that kernels say they were compiled for, such as 86."""
    _loaded().vgpu_set_kernel_version(version)


def start_overdraft(limit: int) -> None:
    """Lets torch past this limit on each device, once it has freed its cache and asks again."""
    _loaded().vgpu_start_overdraft(ctypes.c_size_t(limit))


def most_charged(device: int) -> int:
    """The most that the device has handed out at once, since the overdraft last started."""
    return int(_loaded().vgpu_most_charged(device))


def new_stream() -> int:
    """The handle of a stream on the current device that torch has never had."""
    stream = ctypes.c_void_p()
    _loaded().cudaStreamCreate(ctypes.byref(stream))
    return stream.value or 0


def _loaded() -> ctypes.CDLL:
    if _library is None:
        raise MeasurementError("No virtual GPU is loaded.")
    return _library


def _check_nothing_real_is_loaded() -> None:
    if "torch._C" in sys.modules:
        raise MeasurementError("The virtual GPU must be chosen before `import torch`.")
    for soname in (DRIVER, "libnvidia-ml.so.1", "libcudart.so.12", "libcudart.so.13"):
        try:
            ctypes.CDLL(soname, mode=os.RTLD_NOLOAD)
        except OSError:
            continue
        raise MeasurementError(
            f"The real {soname} is already loaded. Choose the virtual GPU before importing "
            "anything that uses CUDA."
        )
