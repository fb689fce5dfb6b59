"""The GPUs that can be simulated."""

import re
from dataclasses import dataclass

from pytest_torchmem.text.suggestions import suggest
from pytest_torchmem.text.units import BYTES

MiB = 2**20
CONTEXT = 863 * MiB
"""What CUDA keeps for itself outside torch's counters, as published for one A100."""


@dataclass(frozen=True, init=False)
class Gpu:
    """A GPU to simulate: ``Gpu("mine", memory="48 GiB", capability=(8, 9))``.

    ``memory`` is the total that nvidia-smi shows, or ``None`` for no limit. CUDA's compute
    ``capability`` decides the attention kernels and cuBLAS's workspace.
    """

    name: str
    memory: int | None
    capability: tuple[int, int]

    def __init__(
        self, name: str, memory: int | str | None, capability: tuple[int, int] = (8, 0)
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"a GPU's name must be a string that is not empty, not {name!r}.")
        if not isinstance(capability, tuple | list) or list(map(type, capability)) != [int, int]:
            raise ValueError(f"capability is a pair such as (8, 9), not {capability!r}.")
        size = None if memory is None else BYTES.parse(memory)
        if size is not None and size <= CONTEXT:
            raise ValueError(
                f"a memory of {BYTES.format(size)} would not hold CUDA's own "
                f"{BYTES.format(CONTEXT)}. Give it with a unit, such as '24 GiB'."
            )
        vars(self).update(name=name.strip(), memory=size, capability=tuple(capability))

    @property
    def usable(self) -> int | None:
        return None if self.memory is None else self.memory - CONTEXT


CPU = Gpu("cpu", None)
"""Stands for no GPU at all: the CPU's own kernels, and no caching allocator."""

# The name, the gigabytes that are advertised, the MiB that nvidia-smi shows, and the capability.
_KNOWN = [
    ("t4", 16, 15360, (7, 5)),
    ("v100-16gb", 16, 16384, (7, 0)),
    ("v100-32gb", 32, 32768, (7, 0)),
    ("a10", 24, 23028, (8, 6)),
    ("a10g", 24, 23028, (8, 6)),
    ("a40", 48, 46068, (8, 6)),
    ("a100-40gb", 40, 40960, (8, 0)),
    ("a100-80gb", 80, 81920, (8, 0)),
    ("l4", 24, 23034, (8, 9)),
    ("l40s", 48, 46068, (8, 9)),
    ("h100-80gb", 80, 81559, (9, 0)),
    ("h200", 141, 143771, (9, 0)),
    ("rtx-a6000", 48, 49140, (8, 6)),
    ("rtx-2080-ti", 11, 11264, (7, 5)),
    ("rtx-3060", 12, 12288, (8, 6)),
    ("rtx-3090", 24, 24576, (8, 6)),
    ("rtx-4070", 12, 12282, (8, 9)),
    ("rtx-4080", 16, 16376, (8, 9)),
    ("rtx-4090", 24, 24564, (8, 9)),
    ("rtx-5090", 32, 32607, (12, 0)),
]
GPUS = {name: Gpu(name, size * MiB, capability) for name, _, size, capability in _KNOWN}
GPUS |= {"cuda": Gpu("cuda", None), "cpu": CPU}
_SIZES = {name: f"{gigabytes}gb" for name, gigabytes, _, _ in _KNOWN}


def find_gpu(gpu: str | Gpu) -> Gpu:
    if isinstance(gpu, Gpu):
        return gpu
    if not isinstance(gpu, str):
        raise TypeError(f"simulate takes the name of a GPU or a Gpu, not {gpu!r}.")
    typed = _normalized(gpu)
    found = [known for name, known in GPUS.items() if typed in _spellings(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{gpu!r} is ambiguous: say {' or '.join(repr(g.name) for g in found)}.")
    raise ValueError(
        f"there is no GPU named {gpu!r}. {suggest(gpu, GPUS)} "
        "Gpu(name, memory, capability) describes any other."
    )


def _normalized(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\s_-]", "", name.casefold())


def _spellings(name: str) -> tuple[str, str]:
    size = _SIZES.get(name, "")
    bare = _normalized(name).removesuffix(size)
    return bare, bare + size
