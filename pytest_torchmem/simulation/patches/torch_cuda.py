"""``torch.cuda``, answering for the simulated GPU."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from pytest_torchmem import notes
from pytest_torchmem.recording.tracing.frames import module_name
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.fake import call_stack
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.simulation.values.unknown_scalar import MADE_UP_NUMBER
from pytest_torchmem.source_files import is_installed

_AMP_MODULES = ("torch.amp.", "torch.cuda.amp.")
_FINDING_A_GPU = {"is_available", "device_count"}
_SAME_WITHOUT_A_GPU = {"torch", "transformers"}
"""Their models go by their tensors' devices. transformers' Trainer asks through accelerate."""
_ONLY_ASK_FOR_SIZES = {("transformers.modeling_utils", "caching_allocator_warmup")}


class _FinishedStream:
    """A stream or an event, on a GPU where everything has always finished."""

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *args, **kwargs: MADE_UP_NUMBER if name == "elapsed_time" else self


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> object:
        raise AttributeError(
            f"simulate does not know a GPU's {name}. The virtual GPU (--torchmem-gpu) does."
        )


def install(patcher: Patcher, router: EventRouter) -> None:
    gpu, spec = router.gpu, router.gpu.spec
    imports = call_stack.import_depth()
    total = spec.memory or sys.maxsize
    major, minor = spec.capability
    properties = {
        "name": spec.torch_name,
        "total_memory": total,
        "major": major,
        "minor": minor,
        "multi_processor_count": spec.multiprocessors,
        "warp_size": 32,
        "max_threads_per_block": 1024,
        "is_integrated": 0,
        "is_multi_gpu_board": 0,
    }
    answers: dict[str, Callable[[], object]] = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda: None,
        "synchronize": lambda: None,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda: spec.torch_name,
        "get_device_capability": lambda: spec.capability,
        "get_device_properties": lambda: _Properties(**properties),
        "mem_get_info": lambda: (max(0, (spec.usable or total) - gpu.allocator.reserved), total),
        "memory_allocated": lambda: gpu.allocator.allocated,
        "memory_reserved": lambda: gpu.allocator.reserved,
        "max_memory_allocated": lambda: gpu.most_allocated,
        "max_memory_reserved": lambda: gpu.most_reserved,
        "reset_peak_memory_stats": gpu.reset_peaks,
        "empty_cache": lambda: _empty_cache(router),
        "current_stream": _FinishedStream,
        "default_stream": _FinishedStream,
        "stream": nullcontext,
    }

    def respond(answer: Callable[[], object], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _sees_simulation(caller := call_stack.caller(skipping=())):
            router.flush()
            return answer()
        real = original(*args, **kwargs)
        if (
            original.__name__ in _FINDING_A_GPU
            and not real
            and call_stack.import_depth() <= imports
        ):
            library = module_name(caller).partition(".")[0]
            if library not in _SAME_WITHOUT_A_GPU:
                router.note_from_now_on(notes.LIBRARY_SAW_NO_GPU.format(library=library))
        return real

    def is_bf16_supported(original: Any, /, including_emulation: bool = True) -> Any:
        return respond(lambda: including_emulation or major >= 8, original, including_emulation)

    for kind in (torch.cuda.Event, torch.cuda.Stream):
        patcher.wrap(kind, "__new__", partial(respond, _FinishedStream))
    for name, answer in answers.items():
        patcher.wrap(torch.cuda, name, partial(respond, answer))
    patcher.wrap(torch.cuda, "is_bf16_supported", is_bf16_supported)


def _empty_cache(router: EventRouter) -> None:
    router.gpu.allocator.empty_cache()
    for queue in router.queues.values():
        queue += router.gpu.state()


def _sees_simulation(caller: FrameType) -> bool:
    """Libraries and module constants cache these answers, so they get the real machine's."""
    name = module_name(caller)
    if name.startswith(_AMP_MODULES) or (name, caller.f_code.co_name) in _ONLY_ASK_FOR_SIZES:
        return True
    is_library = name.partition(".")[0] == "torch" or is_installed(caller.f_code.co_filename)
    is_imported = caller.f_back is not None and module_name(caller.f_back).startswith("importlib.")
    return not (is_library or is_imported)
