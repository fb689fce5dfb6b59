"""``torch.compile`` without machine code or autotuning, and with a cache that no real GPU reads."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.torch_compat import inductor
from pytest_torchmem.torch_compat.modes import DispatchMode
from pytest_torchmem.virtual_gpu.build import build_libraries
from pytest_torchmem.virtual_gpu.wrapping import wrap_after_import

_MILLISECONDS = 1.0


class _ScalarsOnTheCpu(DispatchMode):  # type: ignore[no-untyped-call]
    """Folding constants would otherwise reserve a segment, and only when the cache is cold."""

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # The CPU lacks a few kernels, and a constant of many elements stays on the device.
        with suppress(RuntimeError):
            return operator(*map(_on_cpu, args), **{k: _on_cpu(v) for k, v in kwargs.items()})
        return operator(*args, **kwargs)


def _on_cpu(value: object) -> object:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    is_scalar = isinstance(value, torch.Tensor) and value.is_cuda and value.numel() == 1
    return value.cpu() if is_scalar else value  # type: ignore[attr-defined]


def install(gpu: Gpu) -> None:
    # Inductor's own keys have only the GPU's name.
    major, minor = gpu.capability
    cache = build_libraries().parent / f"inductor-sm{major}{minor}-{gpu.multiprocessors}"
    _use_cache(cache)
    os.environ.update(dict.fromkeys(inductor.REMOTE_CACHES, "0"))
    # Inductor's workers are new processes, which would take longer to start than they could save.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    wrap_after_import(*inductor.CACHE_DIR, partial(_cache_dir, cache))
    wrap_after_import(*inductor.PRECOMPILE, _precompile)
    wrap_after_import(*inductor.LAUNCH, _launch)
    wrap_after_import(*inductor.SELECT_ALGORITHM, _select_algorithm)
    # Timing allocates, and only when the cache is cold, which would change `reserved`.
    wrap_after_import(*inductor.KNOWN_PADDING, lambda *args, **kwargs: False)
    wrap_after_import(*inductor.BENCHMARK, lambda *args, **kwargs: _MILLISECONDS)
    wrap_after_import(*inductor.BENCHMARK_MODULE, _benchmark_module)
    wrap_after_import(*inductor.TRACE_PATTERNS, _trace_patterns)
    for module, method in inductor.CONSTANT_FOLDING:
        wrap_after_import(module, method, _fold_constants)


def _use_cache(cache: Path) -> None:
    """Its graphs hold choices that were never timed, which a real GPU must not take over."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)


def _cache_dir(cache: Path, original: Callable[[], str]) -> str:
    _use_cache(cache)  # The program may have set the variable since.
    return original()


def _precompile(original: Callable[..., None], kernel: object, *args: Any, **kwargs: Any) -> None:
    if inductor.needs_machine_code(kernel):
        original(kernel, *args, **kwargs)
        inductor.keep_first_config(kernel)


def _launch(original: Callable[..., Any], kernel: object, /, *args: Any, **kwargs: Any) -> Any:
    return original(kernel, *args, **kwargs) if inductor.needs_machine_code(kernel) else None


def _select_algorithm(
    original: Callable[..., Any],
    selector: object,
    name: str,
    choices: Sequence[object],
    input_nodes: object,
    layout: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Prefers torch's own operator, into which nothing is fused, so that no buffer is missed."""
    if layout.device.type == "cuda":
        choices = [*filter(inductor.is_library_call, choices), *choices][:1]
    return original(selector, name, choices, input_nodes, layout, *args, **kwargs)


def _trace_patterns(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with inductor.without_real_constants():
        return original(*args, **kwargs)


def _fold_constants(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with _ScalarsOnTheCpu():  # type: ignore[no-untyped-call]
        return original(*args, **kwargs)


def _benchmark_module(
    original: object, scheduling: object, mod: Any, *args: Any, **kwargs: Any
) -> tuple[float, str]:
    return _MILLISECONDS, mod.__file__
