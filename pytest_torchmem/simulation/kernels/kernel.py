"""The description of one operator: what it does that fake CPU tensors do not show."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.notes import Note
from pytest_torchmem.recording.tracking.storages import size_of

Sizes: TypeAlias = Callable[..., list[int]]
"""Takes an operator's positional arguments, and returns sizes in bytes."""


def _nothing(*args: object) -> list[int]:
    return []


@dataclass(frozen=True)
class Kernel:
    """One entry of the registry. The defaults describe an operator that needs no help."""

    names: str
    """The aten operators that it describes, with spaces between them."""
    _: KW_ONLY

    # On CUDA only.
    compose: Callable[..., Any] | None = None
    """Calls the operators that this one is made of, above autograd. It takes the `Gpu` and then the
    operator's arguments, and returns ``NotImplemented`` where CUDA does what the CPU does."""
    overload: str = "default"
    """The overload that ``compose`` replaces."""
    results: Callable[..., Any] | None = None
    """Makes the results, if their size, dtype or layout is not the CPU's."""
    workspace: Sizes = _nothing
    """What the kernel allocates for itself while it runs."""
    scratch: Callable[[Gpu, SimpleNamespace, Any], list[int]] | None = None
    """Like ``workspace``, but it takes the `Gpu`, all the arguments by name, and the result."""
    inside: Callable[[SimpleNamespace], Any] | None = None
    """Calls the operators that its kernel does, below autograd. It takes the arguments by name."""
    cuda_copies: Sizes | None = None
    """Takes the place of ``copies``."""
    uses_cublas: bool = False
    widens_in_kernel: bool = False
    """Despite ``casts_input``, it needs no copy to get an fp32 result from half precision."""
    autocast: Literal["fp32", "lower", "fp16", "fp32_result", "widest", "error"] = "fp32"
    """Its policy in ATen/autocast_mode.h. The dispatcher says whether it has one at all."""

    # On CUDA and on the CPU.
    shape_rule: Callable[..., Any] | None = None
    """Makes the results, if torch's rule for fake tensors refuses inputs that its kernels take."""
    copies: Sizes = _nothing
    """The dense copies that the kernel makes of its inputs."""
    casts_input: bool = False
    """It copies its input to the dtype of its result."""
    allocates_unreduced: bool = False
    """A loss that allocates all its terms before it reduces them."""
    shrinks_result: bool = False
    """It allocates a result as large as its input and shrinks that, which frees nothing."""
    decomposes: bool = False
    """A dispatch mode gets it whole, but the operators inside it are what counts."""
    adds_in_place: bool = False
    """Its decomposition adds a bias or a mask in place, but not under a dispatch mode."""
    in_place_in_backward: bool = False
    """Where autograd calls it, a run without a dispatch mode calls its in-place variant."""
    note: Note | None = None

    def copy_sizes(self, args: Sequence[Any], result: Tensor, *, on_cuda: bool) -> list[int]:
        if self.casts_input and args[0].dtype != result.dtype:
            is_half = args[0].dtype in (torch.float16, torch.bfloat16)
            is_free = (
                on_cuda and self.widens_in_kernel and is_half and result.dtype is torch.float32
            )
            return [] if is_free else [args[0].numel() * result.element_size()]
        return ((on_cuda and self.cuda_copies) or self.copies)(*args)

    def workspace_sizes(self, args: Sequence[Any], result: Tensor, *, on_cuda: bool) -> list[int]:
        terms = [size_of(args[0])] if self.allocates_unreduced and not result.dim() else []
        return terms + (self.workspace(*args) if on_cuda else [])
