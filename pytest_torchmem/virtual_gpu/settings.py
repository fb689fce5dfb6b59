"""Which virtual GPU a process has, in the form that its child processes inherit."""

import json
import re
from dataclasses import asdict, dataclass

from pytest_torchmem.gpus import Gpu, check_world_size, find_gpu
from pytest_torchmem.text.units import BYTES
from pytest_torchmem.virtual_gpu.values import DEFAULT_LIMIT

ENVIRONMENT_VARIABLE = "PYTEST_TORCHMEM_GPU"
_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class VirtualGpuSettings:
    """``count`` devices of one kind, on which tensors up to ``value_limit`` hold true values."""

    gpu: Gpu
    count: int
    world_size: int
    value_limit: int

    @classmethod
    def parse(
        cls, gpu: str | Gpu, world_size: int = 1, value_limit: str | int | None = None
    ) -> "VirtualGpuSettings":
        check_world_size(world_size)
        count = min(world_size, _GPUS_PER_NODE)
        if isinstance(gpu, str) and (several := re.fullmatch(r"\s*(\d{1,4})\s*[xX](.+)", gpu)):
            count, gpu = int(several[1]), several[2]
        if (found := find_gpu(gpu)).memory is None:
            raise ValueError(f"{found.name!r} has no size. Name a GPU, such as 'a100-80gb'.")
        limit = DEFAULT_LIMIT if value_limit is None else BYTES.parse(value_limit)
        return cls(found, count, world_size, limit)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "VirtualGpuSettings":
        fields = json.loads(text)
        return cls(**fields | {"gpu": Gpu(**fields["gpu"])})
