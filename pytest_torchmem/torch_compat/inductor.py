"""Where Inductor compiles Triton kernels and times them. None of this imports Inductor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch._subclasses import fake_tensor

from pytest_torchmem.torch_compat.modes import lifting_on_the_cpu

# Each is a module, and the path of an attribute in it.
CACHE_DIR = ("torch._inductor.runtime.cache_dir_utils", "cache_dir")
PRECOMPILE = ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner.precompile")
LAUNCH = ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner.run")
SELECT_ALGORITHM = ("torch._inductor.select_algorithm", "AlgorithmSelectorCache.__call__")
KNOWN_PADDING = ("torch._inductor.fx_passes.pad_mm", "get_cached_should_pad")
"""Whether padding a matrix product is faster. If unknown, Inductor allocates both to time them."""
BENCHMARK = ("torch._inductor.runtime.benchmarking", "benchmarker.benchmark_gpu")
BENCHMARK_MODULE = ("torch._inductor.codegen.triton", "TritonScheduling.benchmark_codegened_module")
TRACE_PATTERNS = ("torch._inductor.fx_passes.joint_graph", "lazy_init")
"""Its examples are fake tensors, but ``torch.tensor`` first makes a real one on the device."""
CONSTANT_FOLDING = tuple(
    ("torch._inductor.fx_passes.joint_graph", f"UniformValueConstantFolder.{method}")
    for method in ("__init__", "run")
)
"""These compute with tensors of one element on the device, and keep only the numbers."""

REMOTE_CACHES = tuple(
    f"TORCHINDUCTOR_{name}_REMOTE_CACHE"
    for name in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE", "BUNDLED_AUTOTUNE")
)
"""The environment variables that switch them on."""


@contextmanager
def without_real_constants() -> Iterator[None]:
    """Under a fake mode, ``torch.tensor(2.0, device="cuda")`` then allocates nothing there."""
    with lifting_on_the_cpu(), patch.object(fake_tensor, "CONSTANT_NUMEL_LIMIT", 0, create=True):
        yield


def needs_machine_code(autotuner: Any) -> bool:
    """A C++ wrapper loads the binary. Only it tells a tensor descriptor's scratch memory."""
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
