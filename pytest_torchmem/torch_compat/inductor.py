"""Where Inductor compiles Triton kernels and times them. None of this imports Inductor."""

from typing import Any

# Each is a module, and the path of an attribute in it.
CACHE_DIR = ("torch._inductor.runtime.cache_dir_utils", "cache_dir")
PRECOMPILE = ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner.precompile")
LAUNCH = ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner.run")
SELECT_ALGORITHM = ("torch._inductor.select_algorithm", "AlgorithmSelectorCache.__call__")
KNOWN_PADDING = ("torch._inductor.fx_passes.pad_mm", "get_cached_should_pad")
"""Whether padding a matrix product is known to be faster. If not, it allocates both to time them."""
BENCHMARK = ("torch._inductor.runtime.benchmarking", "benchmarker.benchmark_gpu")
BENCHMARK_MODULE = ("torch._inductor.codegen.triton", "TritonScheduling.benchmark_codegened_module")

REMOTE_CACHES = tuple(
    f"TORCHINDUCTOR_{name}_REMOTE_CACHE"
    for name in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE", "BUNDLED_AUTOTUNE")
)
"""The environment variables that switch them on."""


def needs_machine_code(autotuner: Any) -> bool:
    """A C++ wrapper loads the binary. A tensor descriptor's scratch memory is known only from it."""
    try:
        return (
            autotuner.device_props.type != "cuda"
            or bool(autotuner.inductor_meta.get("store_cubin"))
            or "make_tensor_descriptor" in autotuner.fn.src
        )
    except AttributeError:
        return True


def keep_first_config(autotuner: Any) -> None:
    """Once it is compiled, so that its first launch has nothing to time."""
    autotuner.launchers = autotuner.launchers[:1]
    autotuner.inductor_meta["coordinate_descent_tuning"] = False


def is_library_call(choice: object) -> bool:
    """Whether a choice of max-autotune is torch's own operator, and not a Triton template."""
    return type(choice).__name__ == "ExternKernelCaller"
