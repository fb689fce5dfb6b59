"""The types of device whose memory can be measured."""

import operator
from collections.abc import Callable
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


def has_other_accelerator() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type not in DEVICE_TYPES


def refusing_mps() -> Callable[[], None]:
    """Returns a check that refuses MPS if its counters have moved since now.

    Its allocator tells the profiler nothing, and without shapes no operator names its device.
    """
    if not torch.backends.mps.is_available():
        return lambda: None
    counters = (torch.mps.current_allocated_memory, torch.mps.driver_allocated_memory)
    least = [counter() for counter in counters]

    def check() -> None:
        now = [counter() for counter in counters]
        if any(map(operator.gt, now, least)):
            supported_name(torch.device("mps"))
        least[:] = now  # A free may be of an earlier test's tensor.

    return check
