"""``torch.cuda``, answering for the simulated GPU."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from pytest_torchmem.recording.tracing.frames import module_name
from pytest_torchmem.recording.tracing.tracer import running_frames
from pytest_torchmem.simulation.event_router import EventRouter
from pytest_torchmem.simulation.memory.simulated_gpu import SimulatedGpu
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.simulation.values.unknown_scalar import MADE_UP_NUMBER

_ASKING_FOR_AMP = ("torch.amp.", "torch.cuda.amp.")


class _FinishedStream:
    """A stream or an event, on a GPU where everything has always finished."""

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *args, **kwargs: MADE_UP_NUMBER if name == "elapsed_time" else self


def install(patcher: Patcher, router: EventRouter) -> None:
    gpu, spec = router.gpu, router.gpu.spec
    total = spec.memory or sys.maxsize
    major, minor = spec.capability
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
        "get_device_properties": lambda: SimpleNamespace(
            name=spec.name, total_memory=total, major=major, minor=minor
        ),
        "mem_get_info": lambda: (max(0, (spec.usable or total) - gpu.allocator.reserved), total),
        "memory_allocated": lambda: gpu.allocator.allocated,
        "memory_reserved": lambda: gpu.allocator.reserved,
        "max_memory_allocated": lambda: gpu.most_allocated,
        "max_memory_reserved": lambda: gpu.most_reserved,
        "reset_peak_memory_stats": gpu.reset_peaks,
        "empty_cache": lambda: _empty_cache(gpu, router),
        "current_stream": _FinishedStream,
        "default_stream": _FinishedStream,
        "stream": nullcontext,
    }
    for kind in (torch.cuda.Event, torch.cuda.Stream):
        patcher.wrap(kind, "__new__", _answering(_FinishedStream, router))
    for name, answer in answers.items():
        patcher.wrap(torch.cuda, name, _answering(answer, router))


def _empty_cache(gpu: SimulatedGpu, router: EventRouter) -> None:
    gpu.allocator.empty_cache()
    for queue in router.queues.values():
        queue += gpu.state()


def _answering(answer: Callable[[], object], router: EventRouter) -> Callable[..., Any]:
    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _caller_sees_simulation():
            return original(*args, **kwargs)
        router.flush()
        return answer()

    return wrapper


def _caller_sees_simulation() -> bool:
    """Libraries and module constants cache these answers, so they get the real machine's."""
    caller = next(
        frame
        for frame in running_frames(sys._getframe(1))
        if not module_name(frame).startswith("pytest_torchmem.")
    )
    name, code = module_name(caller), caller.f_code
    if name.startswith(_ASKING_FOR_AMP):
        return True
    is_library = name.partition(".")[0] == "torch" or f"-packages{os.sep}" in code.co_filename
    is_imported = caller.f_back is not None and "importlib" in caller.f_back.f_code.co_filename
    return not (is_library or is_imported)
