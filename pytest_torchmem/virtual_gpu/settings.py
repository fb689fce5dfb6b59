"""Which virtual GPU a process has, in the form that its child processes inherit."""

import json
import re
from dataclasses import asdict, dataclass

from pytest_torchmem.gpus import Gpu, check_world_size, find_gpu
from pytest_torchmem.multiprocess.ranks import VIRTUAL_RUN_ID
from pytest_torchmem.text.units import BYTES
from pytest_torchmem.virtual_gpu.values import DEFAULT_LIMIT

ENVIRONMENT_VARIABLE = "PYTEST_TORCHMEM_GPU"
_GPUS_PER_NODE = 8
_MOST_DEVICES = 64  # As in stand_in.h.


@dataclass(frozen=True)
class VirtualGpuSettings:
    """``count`` devices of one kind, on which tensors up to ``value_limit`` hold true values."""

    gpu: Gpu
    count: int
    world_size: int
    value_limit: int
    is_rank: bool = False
    """Whether the process plays rank 0 of a job that torchrun started, if only of a job of one."""

    @classmethod
    def parse(
        cls, gpu: str | Gpu, world_size: int | None = None, value_limit: str | int | None = None
    ) -> "VirtualGpuSettings":
        is_rank, world_size = world_size is not None, 1 if world_size is None else world_size
        check_world_size(world_size)
        count = min(world_size, _GPUS_PER_NODE)
        if isinstance(gpu, str) and (several := re.fullmatch(r"\s*(\d{1,4})\s*[xX](.+)", gpu)):
            count, gpu = int(several[1]), several[2]
        if not 1 <= count <= _MOST_DEVICES:
            raise ValueError(f"a process can have 1 to {_MOST_DEVICES} virtual GPUs, not {count}.")
        if (found := find_gpu(gpu)).memory is None:
            raise ValueError(f"{found.name!r} has no size. Name a GPU, such as 'a100-80gb'.")
        limit = DEFAULT_LIMIT if value_limit is None else BYTES.parse(value_limit)
        return cls(found, count, world_size, limit, is_rank)

    def torchrun_variables(self) -> dict[str, str]:
        """What torchrun tells rank 0, except that there is no store at any port."""
        per_node = max(1, min(self.count, self.world_size))
        variables = {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), 0),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.world_size),
            "LOCAL_WORLD_SIZE": per_node,
            "GROUP_WORLD_SIZE": -(-self.world_size // per_node),
            "ROLE_NAME": "default",
            "MASTER_ADDR": "localhost",
            "MASTER_PORT": 0,
            "TORCHELASTIC_RUN_ID": VIRTUAL_RUN_ID,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCHELASTIC_ERROR_FILE": "",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        }
        return {name: str(value) for name, value in variables.items()}

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "VirtualGpuSettings":
        fields = json.loads(text)
        return cls(**fields | {"gpu": Gpu(**fields["gpu"])})
