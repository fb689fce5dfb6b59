"""Keeps Python code that looks at its tensors on the path that it takes with real ones."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from pytest_torchmem import notes
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.torch_compat import patch_targets
from pytest_torchmem.torch_compat.modes import FakeTensor

_TRANSFORMERS = "transformers.utils.import_utils"
_NO_DDP = (
    "DistributedDataParallel cannot be simulated. Simulate the bare model: DDP adds one copy of "
    "the gradients, or none with gradient_as_bucket_view=True."
)


class LibraryPatches:
    """Patches the parts of torch and transformers that treat fake tensors differently."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._patched_transformers = False

    def install(self, router: EventRouter) -> None:
        patcher = self._patcher
        for types in patch_targets.foreach_type_lists():
            types.append(FakeTensor)
            patcher.callback(types.remove, FakeTensor)
        if router.gpu.is_cuda:
            for module, name in patch_targets.optimizers_device_lists():
                patcher.wrap(module, name, _with_the_cpu)
        # The original draws again until no value is out of bounds, which needs values.
        patcher.replace(*patch_targets.TRUNCATED_NORMAL, _plain_normal)
        # The fast path's fused operators hide what they allocate, which the slow path shows.
        mha = torch.backends.mha
        patcher.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        patcher.refuse(torch.nn.parallel.DistributedDataParallel, "__init__", _NO_DDP)

        def note_compiled(original: Callable[[object], object], compiler: object) -> object:
            if compiler:
                router.emit(notes.COMPILE_SKIPPED)
            return original(compiler)

        patcher.wrap(*patch_targets.compiler_entry(), note_compiled)

    def patch_new_imports(self) -> None:
        """Called for every operator, as a library may be imported inside the block."""
        module = None if self._patched_transformers else sys.modules.get(_TRANSFORMERS)
        if hasattr(module, "is_fake_tensor"):
            self._patched_transformers = True
            # Otherwise it would build a mask, and so lose flash attention.
            self._patcher.replace(module, "is_fake_tensor", lambda tensor: False)


@contextmanager
def without_compilers() -> Iterator[None]:
    # Under a dispatch mode, compiled code would give up on compiling for good. TorchScript would
    # learn from this run, and fuse operators into kernels that need data.
    with torch.compiler.set_stance("force_eager"), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        yield


def _with_the_cpu(devices: Callable[..., list[str]], *args: object, **kwargs: object) -> list[str]:
    return [*devices(*args, **kwargs), "cpu"]


def _plain_normal(tensor: torch.Tensor, *bounds: object, **options: object) -> torch.Tensor:
    with torch.no_grad():
        return tensor.normal_()
