"""A process group in which this process is rank 0 and the others do not exist."""

from collections.abc import Callable
from typing import Any

from torch import distributed

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording.tracing.tracer import untraced
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.torch_compat.distributed import SHAPE_INFERENCE, distributed_parts
from pytest_torchmem.torch_compat.modes import without_dispatch_modes


def init_fake_process_group(patcher: Patcher, size: int) -> None:
    if not distributed.is_available():
        raise MeasurementError("world_size needs a torch that was built with torch.distributed.")
    if distributed.is_initialized():
        raise MeasurementError(
            "world_size sets up a process group, and there is one already. Destroy that first."
        )
    parts = distributed_parts()
    distributed.init_process_group("fake", store=parts.fake_store(), rank=0, world_size=size)
    patcher.callback(parts.forget_shardings)
    patcher.callback(distributed.destroy_process_group)
    # A training script sets up its own.
    patcher.replace(distributed, "init_process_group", lambda *args, **kwargs: None)
    patcher.replace(distributed, "destroy_process_group", lambda *args, **kwargs: None)
    patcher.wrap(distributed.device_mesh.DeviceMesh, "__init__", _on_cpu)
    for name in SHAPE_INFERENCE:
        patcher.wrap(parts.propagator, name, _unrecorded)


def _on_cpu(original: Callable[..., None], mesh: object, /, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("device_type", None)
    original(mesh, "cpu", *args[1:], **kwargs)


def _unrecorded(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with without_dispatch_modes():
        return untraced(lambda: original(*args, **kwargs))
