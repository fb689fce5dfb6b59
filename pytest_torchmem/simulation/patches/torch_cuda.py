"""``torch.cuda``, answering for the simulated GPU."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from pytest_torchmem.recording.tracing.frames import module_name
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.fake import call_stack
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.simulation.values.unknown_scalar import MADE_UP_NUMBER

_AMP_MODULES = ("torch.amp.", "torch.cuda.amp.")


class _FinishedStream:
    """A stream or an event, on a GPU where everything has always finished."""

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *args, **kwargs: MADE_UP_NUMBER if name == "elapsed_time" else self


def install(patcher: Patcher, router: EventRouter) -> None:
    gpu, spec = router.gpu, router.gpu.spec
    total = spec.memory or sys.maxsize
    major, minor = spec.capability
    properties = {"name": spec.name, "total_memory": total, "major": major, "minor": minor}
    answers: dict[str, Callable[[], object]] = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda: None,
        "synchronize": lambda: None,
        "is_bf16_supported": lambda: True,  # Older GPUs emulate it.
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda: spec.name,
        "get_device_capability": lambda: spec.capability,
        "get_device_properties": lambda: SimpleNamespace(**properties),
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
        if not _caller_sees_simulation():
            return original(*args, **kwargs)
        router.flush()
        return answer()

    for kind in (torch.cuda.Event, torch.cuda.Stream):
        patcher.wrap(kind, "__new__", partial(respond, _FinishedStream))
    for name, answer in answers.items():
        patcher.wrap(torch.cuda, name, partial(respond, answer))


def _empty_cache(router: EventRouter) -> None:
    router.gpu.allocator.empty_cache()
    for queue in router.queues.values():
        queue += router.gpu.state()


def _caller_sees_simulation() -> bool:
    """Libraries and module constants cache these answers, so they get the real machine's."""
    caller = call_stack.caller(skipping=())
    name, code = module_name(caller), caller.f_code
    if name.startswith(_AMP_MODULES):
        return True
    is_library = name.partition(".")[0] == "torch" or f"-packages{os.sep}" in code.co_filename
    is_imported = caller.f_back is not None and "importlib" in caller.f_back.f_code.co_filename
    return not (is_library or is_imported)
