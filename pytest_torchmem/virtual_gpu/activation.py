"""``use_virtual_gpu``: loads the stand-in library now, and does the rest once torch is imported."""

import os
import sys

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.gpus import Gpu, check_world_size
from pytest_torchmem.multiprocess.ranks import plays_first_rank
from pytest_torchmem.virtual_gpu import library
from pytest_torchmem.virtual_gpu.import_hooks import after_import
from pytest_torchmem.virtual_gpu.settings import ENVIRONMENT_VARIABLE, VirtualGpuSettings

_active: VirtualGpuSettings | None = None


def use_virtual_gpu(
    gpu: str | Gpu, *, world_size: int = 1, value_limit: str | int | None = None
) -> None:
    """Give this process and its children a virtual GPU. Call it before ``import torch``.

    ``gpu`` is a name such as ``"a100-80gb"`` or, for several, ``"4x a100-80gb"``. With a
    ``world_size`` above 1, this process is rank 0 of a job whose other ranks do not run. CUDA
    tensors of up to ``value_limit`` bytes hold true values.
    """
    check_world_size(world_size)
    activate(VirtualGpuSettings.parse(gpu, world_size if world_size > 1 else None, value_limit))


def active_settings() -> VirtualGpuSettings | None:
    """Like the library that it describes, a virtual GPU stays for the life of the process."""
    return _active


def activate(settings: VirtualGpuSettings) -> None:
    global _active
    if settings == _active:
        return
    if _active is not None:
        raise MeasurementError(
            f"this process already has a virtual {_active.gpu.name}, and cannot change it or its "
            "settings. Start a new process."
        )
    if "torch" in sys.modules:
        raise MeasurementError(
            "torch is already imported, and can no longer be given a virtual GPU. Call "
            "use_virtual_gpu before `import torch`, and before importing measure or our other "
            "functions, which import torch. In a notebook, restart the kernel first."
        )
    gpu = settings.gpu
    assert gpu.memory is not None
    properties = gpu.torch_name, gpu.memory, gpu.overhead, gpu.capability, gpu.multiprocessors
    library.load(library.DeviceProperties(*properties, settings.count))
    _active = settings
    os.environ[ENVIRONMENT_VARIABLE] = settings.to_json()
    _set_torchrun_variables(settings)
    # We do not import torch: the user may still want to set its environment variables.
    after_import("torch", lambda _: _set_up_torch(settings))


def activate_inherited() -> None:
    """Python calls this as a child process starts, through pytest_torchmem_virtual_gpu.pth."""
    if text := os.environ[ENVIRONMENT_VARIABLE]:
        activate(VirtualGpuSettings.from_json(text))


def _set_torchrun_variables(settings: VirtualGpuSettings) -> None:
    variables = settings.torchrun_variables()
    if settings.is_rank:
        os.environ.update(variables)
    elif plays_first_rank():  # Our parent does, and has given us other settings.
        for name in variables:
            os.environ.pop(name, None)


def _set_up_torch(settings: VirtualGpuSettings) -> None:
    from pytest_torchmem.virtual_gpu import device, first_rank

    values = device.install(settings)
    if settings.is_rank:
        first_rank.install(settings.world_size, values)
    else:
        first_rank.explain_missing_ranks()
