"""A program's own Triton kernels: checked and launched, but neither compiled nor autotuned."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from pytest_torchmem.torch_compat import triton_compiler
from pytest_torchmem.virtual_gpu.wrapping import wrap_after_import


class UncompiledKernel:
    """Stands for Triton's ``CompiledKernel``, in memory only, so that no cache can hold it.

    It is compiled after all for a program that asks about its machine code, as for ``n_regs``.
    """

    function = packed_metadata = None

    def __init__(self, compile_it: Callable[[], Any]) -> None:
        self._compile = compile_it

    @cached_property
    def _compiled(self) -> Any:
        return self._compile()

    def __getattr__(self, name: str) -> Any:
        # Triton asks each kernel for a `result`, to tell whether it is a future.
        if name == "result" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._compiled, name)

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *args, stream=None: _check_pointers(args)

    def launch_metadata(self, *args: object) -> None:
        """For Triton's profiler, which has nothing to time."""

    def run(self, *args: object) -> None:
        _check_pointers(args[triton_compiler.LAUNCH_SETTINGS :])


def _check_pointers(arguments: tuple[object, ...]) -> None:
    for place, one in enumerate(arguments):
        if isinstance(one, tuple):
            _check_pointers(one)
        elif isinstance(one, torch.Tensor) and one.is_cpu and one.numel() and not one.is_pinned():
            raise ValueError(
                f"Pointer argument (at {place}) cannot be accessed from Triton (cpu tensor?)"
            )


def install() -> None:
    wrap_after_import(*triton_compiler.JIT_COMPILE, _create_binder)
    wrap_after_import(*triton_compiler.PRUNE_CONFIGS, _first_valid_config)
    wrap_after_import(*triton_compiler.BENCHMARK_CONFIG, lambda *args, **kwargs: [1.0] * 3)
    wrap_after_import(*triton_compiler.STORED_TIMINGS, _without_disk_cache)


def _create_binder(original: Callable[[Any], Any], function: Any) -> Any:
    binder = original(function)
    if hasattr(function, "compile"):
        function.compile = partial(_compile, function.compile)
    return binder


def _compile(
    original: Callable[..., Any], source: object, target: object, options: Any, **kwargs: Any
) -> Any:
    compile_it = partial(original, source, target=target, options=options, **kwargs)
    code = triton_compiler.intermediate_code(source, target, options)
    # A launch allocates memory for such descriptors, and only the compiler knows how much.
    if code is None or "make_tensor_descriptor" in code:
        return compile_it()
    return UncompiledKernel(compile_it)


def _first_valid_config(
    original: Callable[..., list[Any]], tuner: Any, kwargs: dict[str, Any]
) -> list[Any]:
    configs = original(tuner, kwargs)
    if "warmup" not in kwargs:  # Not a launch: the arguments may be mere dtypes.
        return configs
    for config in configs:
        given = kwargs | config.all_kwargs() | {"grid": None, "warmup": True}
        try:
            if config.pre_hook:
                config.pre_hook(tuner.nargs | given)
            tuner.fn.run(*tuner.nargs.values(), **given)
        except Exception as error:
            if not triton_compiler.rejects_config(error):
                raise
        else:
            return [config]
    return configs[:1]


def _without_disk_cache(
    original: object, tuner: object, key: object, configs: object, choose: Callable[[], None]
) -> bool:
    """A real GPU would take the made-up times from there."""
    choose()
    return False
