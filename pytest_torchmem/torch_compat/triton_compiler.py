"""Inside Triton, the release of which torch pins. None of this imports it early."""

from importlib import import_module
from typing import Any

# Each is a module, and the path of an attribute in it.
JIT_COMPILE = ("triton.runtime.jit", "JITFunction.create_binder")
"""Gives a kernel the ``compile`` attribute with which it is compiled for new arguments."""
PRUNE_CONFIGS = ("triton.runtime.autotuner", "Autotuner.prune_configs")
BENCHMARK_CONFIG = ("triton.runtime.autotuner", "Autotuner._bench")
STORED_TIMINGS = ("triton.runtime.autotuner", "Autotuner.check_disk_cache")

LAUNCH_SETTINGS = 9
"""How many arguments of a compiled kernel's ``run`` come before those of the kernel itself."""


def intermediate_code(source: Any, target: object, options: dict[str, Any]) -> str | None:
    """The first and fastest stage of compiling, which finds the mistakes in a kernel's source.

    ``None`` if this release of Triton does it another way.
    """
    try:
        compiler = import_module("triton.compiler.compiler")
        backend, context = compiler.make_backend(target), compiler.ir.context()
        parsed = backend.parse_options(options | source.parse_options())
        compiler.ir.load_dialects(context)
        backend.load_dialects(context)
        parts = backend.get_codegen_implementation(parsed), backend.get_module_map()
        # Triton wraps whatever the kernel's own source raises in its CompilationError.
        return str(source.make_ir(target, parsed, *parts, context))
    except (AttributeError, ImportError, TypeError):
        return None


def rejects_config(error: Exception) -> bool:
    """Whether the autotuner would go on to its next config."""
    return type(error).__name__ in ("CompileTimeAssertionFailure", "OutOfResources", "PTXASError")
