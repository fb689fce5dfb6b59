"""``--torchmem-gpu``: starts the virtual GPU before anything imports torch, or restarts pytest."""

import os
import sys
from pathlib import Path

import pytest

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.virtual_gpu.activation import activate, active_settings
from pytest_torchmem.virtual_gpu.build import build_libraries
from pytest_torchmem.virtual_gpu.settings import ENVIRONMENT_VARIABLE, VirtualGpuSettings


def start_virtual_gpu(
    config: pytest.Config, where: str, name: str, world_size: int | None, value_limit: str | None
) -> None:
    """``where`` is the option that gave the GPU's ``name``."""
    try:
        settings = VirtualGpuSettings.parse(name, world_size, value_limit)
        active = active_settings()
        if settings != active and (active or "torch" in sys.modules):
            build_libraries()  # So that what is missing is said by this process.
            _restart(config, settings)
        activate(settings)
    except (ValueError, MeasurementError) as error:
        raise pytest.UsageError(f"{where}: {error}") from None


def _restart(config: pytest.Config, settings: VirtualGpuSettings) -> None:
    """Another plugin has imported torch. In a new process, our .pth file runs before it can."""
    program = Path(sys.argv[0])
    is_pytest = "pytest" in (program.name.replace(".", ""), program.parent.name)
    if not (is_pytest and list(config.invocation_params.args) == sys.argv[1:]):
        raise MeasurementError(
            "torch was imported before pytest could start the virtual GPU. Run pytest as a command "
            "or, before pytest.main and `import torch`, call pytest_torchmem.use_virtual_gpu."
        )
    if os.environ.get(ENVIRONMENT_VARIABLE) == settings.to_json():
        raise MeasurementError(
            "another plugin imports torch first, and Python did not run our "
            "pytest_torchmem_virtual_gpu.pth before it. Install pytest-torchmem again with pip."
        )
    sys.stdout.flush()
    sys.stderr.flush()
    environment = {**os.environ, ENVIRONMENT_VARIABLE: settings.to_json()}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
