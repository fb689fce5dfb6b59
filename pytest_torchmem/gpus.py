"""The table of GPUs, for ``simulate`` and for the virtual GPU."""

import os
import re
from dataclasses import KW_ONLY, dataclass

from pytest_torchmem.text.suggestions import suggest
from pytest_torchmem.text.units import BYTES

MiB = 2**20
CONTEXT = 863 * MiB
"""The overhead of a GPU that the user describes. It is the figure published for one A100."""
DESCRIBE_ANOTHER = "Gpu(name, memory, capability) describes any other."


@dataclass(frozen=True, init=False)
class Gpu:
    """A kind of GPU: ``Gpu("mine", memory="48 GiB", capability=(8, 9))``.

    ``memory`` is its total, or ``None`` for no limit, and ``overhead`` the part of that which
    torch's allocator cannot have. CUDA's compute ``capability`` decides the attention kernels and
    cuBLAS's workspace. ``torch.cuda`` also reports ``multiprocessors`` and ``torch_name``.
    """

    name: str
    memory: int | None
    capability: tuple[int, int]
    _: KW_ONLY
    overhead: int
    multiprocessors: int
    torch_name: str

    def __init__(
        self,
        name: str,
        memory: int | str | None,
        capability: tuple[int, int] = (8, 0),
        *,
        overhead: int | str = CONTEXT,
        multiprocessors: int = 108,
        torch_name: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"a GPU's name must be a string that is not empty, not {name!r}.")
        if not isinstance(capability, tuple | list) or list(map(type, capability)) != [int, int]:
            raise ValueError(f"capability is a pair such as (8, 9), not {capability!r}.")
        if type(multiprocessors) is not int or multiprocessors < 1:
            raise ValueError(f"multiprocessors must be 1 or more, not {multiprocessors!r}.")
        size, overhead = None if memory is None else BYTES.parse(memory), BYTES.parse(overhead)
        if size is not None and size <= overhead:
            raise ValueError(
                f"a memory of {BYTES.format(size)} would not hold CUDA's own "
                f"{BYTES.format(overhead)}. Give it with a unit, such as '24 GiB'."
            )
        fields = vars(self)
        fields.update(name=name.strip(), memory=size, capability=tuple(capability))
        fields.update(overhead=overhead, multiprocessors=multiprocessors)
        fields.update(torch_name=torch_name or name.strip())

    @property
    def usable(self) -> int | None:
        return None if self.memory is None else self.memory - self.overhead


CPU = Gpu("cpu", None)
"""Stands for no GPU at all: the CPU's own kernels, and no caching allocator."""

# Our name, torch's name, the advertised GB, torch's total_memory and the overhead in MiB, the
# capability, and the multiprocessors. docs/gpus.md says where they come from.
_KNOWN = [
    ("t4", "Tesla T4", 16, 15095, 100, (7, 5), 40),
    ("v100-16gb", "Tesla V100-SXM2-16GB", 16, 16160, 380, (7, 0), 80),
    ("v100-32gb", "Tesla V100-PCIE-32GB", 32, 32510, 380, (7, 0), 80),
    ("a10", "NVIDIA A10", 24, 22587, 305, (8, 6), 72),
    ("a10g", "NVIDIA A10G", 24, 22587, 305, (8, 6), 80),
    ("a40", "NVIDIA A40", 48, 45416, 305, (8, 6), 84),
    ("a100-40gb", "NVIDIA A100-SXM4-40GB", 40, 40440, 505, (8, 0), 108),
    ("a100-80gb", "NVIDIA A100-SXM4-80GB", 80, 81150, 510, (8, 0), 108),
    ("l4", "NVIDIA L4", 24, 22561, 235, (8, 9), 58),
    ("l40s", "NVIDIA L40S", 48, 45455, 520, (8, 9), 142),
    ("h100-80gb", "NVIDIA H100 80GB HBM3", 80, 81079, 750, (9, 0), 132),
    ("h200", "NVIDIA H200", 141, 143156, 680, (9, 0), 132),
    ("b200", "NVIDIA B200", 180, 182631, 710, (10, 0), 148),
    ("rtx-a6000", "NVIDIA RTX A6000", 48, 48676, 305, (8, 6), 84),
    ("rtx-2080-ti", "NVIDIA GeForce RTX 2080 Ti", 11, 11019, 305, (7, 5), 68),
    ("rtx-3060", "NVIDIA GeForce RTX 3060", 12, 12044, 305, (8, 6), 28),
    ("rtx-3090", "NVIDIA GeForce RTX 3090", 24, 24125, 305, (8, 6), 82),
    ("rtx-3090-ti", "NVIDIA GeForce RTX 3090 Ti", 24, 24125, 305, (8, 6), 84),
    ("rtx-4070", "NVIDIA GeForce RTX 4070", 12, 11955, 470, (8, 9), 46),
    ("rtx-4080", "NVIDIA GeForce RTX 4080", 16, 16049, 470, (8, 9), 76),
    ("rtx-4090", "NVIDIA GeForce RTX 4090", 24, 24085, 470, (8, 9), 128),
    ("rtx-5090", "NVIDIA GeForce RTX 5090", 32, 32109, 590, (12, 0), 170),
]
GPUS = {
    name: Gpu(name, total * MiB, cc, overhead=other * MiB, multiprocessors=sms, torch_name=label)
    for name, label, _, total, other, cc, sms in _KNOWN
}
GPUS |= {"cuda": Gpu("cuda", None), "cpu": CPU}
_SIZES = {name: f"{gigabytes}gb" for name, _, gigabytes, *_ in _KNOWN}
# The maker, the brand, the form factor and the kind of memory do not change what fits.
_IGNORED = re.compile(r"nvidia|geforce|tesla|rtx|pcie|sxm[2-5]?|hbm\de?|[\s_-]")


def find_gpu(gpu: str | Gpu) -> Gpu:
    if isinstance(gpu, Gpu):
        return gpu
    if not isinstance(gpu, str):
        raise TypeError(f"gpu must be the name of a GPU or a Gpu, not {gpu!r}.")
    typed = _normalized(gpu)
    found = [known for name, known in GPUS.items() if typed in _spellings(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{gpu!r} is ambiguous: say {' or '.join(repr(g.name) for g in found)}.")
    suggestion = suggest(gpu.strip(), GPUS)
    raise ValueError(f"there is no GPU named {gpu!r}. {suggestion} {DESCRIBE_ANOTHER}")


def cublas_workspace(gpu: Gpu) -> int:
    """What each thread keeps after its first product, by torch's CublasHandlePool.cpp."""
    if buffers := re.findall(r":([0-9]+):([0-9]+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(kibibytes) * int(count) for kibibytes, count in buffers) * 1024
    return 32 * MiB if gpu.capability >= (9, 0) else (2 * 4096 + 8 * 16) * 1024


def check_world_size(world_size: int) -> None:
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"world_size must be a whole number, 1 or more, not {world_size!r}.")


def _normalized(name: str) -> str:
    return _IGNORED.sub("", name.casefold())


def _spellings(name: str) -> tuple[str, str]:
    size = _SIZES.get(name, "")
    bare = _normalized(name).removesuffix(size)
    return bare, bare + size
