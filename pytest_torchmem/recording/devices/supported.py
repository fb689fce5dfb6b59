"""The types of device whose memory can be measured."""

from functools import cache

import torch

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording.devices.cuda import Cuda
from pytest_torchmem.recording.devices.device import Cpu, Device

DEVICE_TYPES: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


@cache
def supported_name(device: torch.device) -> str:
    """Refuses a device whose figures would be missing, since a 0 passes every budget."""
    if device.type not in (*DEVICE_TYPES, "meta"):
        raise MeasurementError(
            f"the block uses the device {device.type!r}, whose memory cannot be measured. Run this "
            f"test on one of these: {', '.join(DEVICE_TYPES)}."
        )
    return str(device)
