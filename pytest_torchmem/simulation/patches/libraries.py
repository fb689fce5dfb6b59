"""Keeps Python code that looks at its tensors on the path that it takes with real ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pytest_torchmem import notes
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.torch_compat import patch_targets
from pytest_torchmem.torch_compat.modes import FakeTensor

_TRANSFORMERS = "transformers.utils.import_utils"
_LOADER = "transformers.core_model_loading"
_NO_DDP = (
    "DistributedDataParallel cannot be simulated. Simulate the bare model: DDP adds one copy of "
    "the gradients, or none with gradient_as_bucket_view=True."
)


class LibraryPatches:
    """Patches the parts of torch and transformers that treat fake tensors differently."""

    def __init__(self, patcher: Patcher, router: EventRouter) -> None:
        self._patcher, self._router = patcher, router

    def install(self) -> None:
        patcher, router = self._patcher, self._router
        for types in patch_targets.foreach_type_lists():
            types.append(FakeTensor)
            patcher.callback(types.remove, FakeTensor)
        if router.gpu.is_cuda:
            for module, name in patch_targets.optimizers_device_lists():
                patcher.wrap(module, name, _with_the_cpu)
        # The original draws again until no value is out of bounds, which needs values.
        patcher.replace(*patch_targets.TRUNCATED_NORMAL, _plain_normal)
        if router.gpu.is_cuda:
            patcher.wrap(torch.nn.TransformerEncoder, "forward", self._encode)
        else:  # We do not know what the CPU's fused operators allocate, which the slow path shows.
            patcher.enter_context(_without_fast_path())
        patcher.refuse(torch.nn.parallel.DistributedDataParallel, "__init__", _NO_DDP)

        def note_compiled(original: Callable[[object], object], compiler: object) -> object:
            if compiler:
                router.emit(notes.COMPILE_SKIPPED)
            return original(compiler)

        patcher.wrap(*patch_targets.compiler_entry(), note_compiled)
        patcher.wrap(torch.autograd.graph.save_on_cpu, "__enter__", self._note_offloading)
        # Otherwise it would build a mask, and so lose flash attention.
        patcher.wrap_once_imported(_TRANSFORMERS, "is_fake_tensor", lambda original, tensor: False)
        patcher.wrap_once_imported(_LOADER, "is_env_variable_true", _loading_on_this_thread)
        patcher.wrap_once_imported("accelerate.accelerator", "Accelerator.prepare", self._prepare)

    def _note_offloading(self, original: Callable[[object], object], hooks: object) -> object:
        self._router.note_offloading()
        return original(hooks)

    def _encode(self, original: Any, encoder: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With a padding mask, the fast path takes nested tensors, whose sizes depend on it."""
        padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
        if padding is None or encoder.training or not encoder.use_nested_tensor:
            return original(encoder, *args, **kwargs)
        if not torch.is_grad_enabled():
            self._router.emit(notes.PADDING_COUNTED)
        with _without_fast_path():
            return original(encoder, *args, **kwargs)

    def _prepare(self, original: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        """accelerate looks for a GPU once in a process, which may have been before the block."""
        if self._router.gpu.is_cuda and accelerator.device.type == "cpu":
            self._router.note_from_now_on(notes.LIBRARY_SAW_NO_GPU.format(library="accelerate"))
        return original(accelerator, *args, **kwargs)


@contextmanager
def without_compilers() -> Iterator[None]:
    # Under a dispatch mode, compiled code would give up on compiling for good. TorchScript would
    # learn from this run, and fuse operators into kernels that need data.
    with torch.compiler.set_stance("force_eager"), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        yield


@contextmanager
def _without_fast_path() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _loading_on_this_thread(is_set: Callable[[str], bool], variable: str) -> bool:
    """``from_pretrained`` would move weights on other threads, which are not simulated."""
    return variable == "HF_DEACTIVATE_ASYNC_LOAD" or is_set(variable)


def _with_the_cpu(devices: Callable[..., list[str]], *args: object, **kwargs: object) -> list[str]:
    return [*devices(*args, **kwargs), "cpu"]


def _plain_normal(tensor: torch.Tensor, *bounds: object, **options: object) -> torch.Tensor:
    with torch.no_grad():
        return tensor.normal_()
