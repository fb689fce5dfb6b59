"""Kernels that run without one of torch's operators: Triton's, CUDA graphs and extensions.

What they write to a new tensor is made up without our doing. This is for the tensors that they
change, such as an accumulator that starts as zeros.
"""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch

from pytest_torchmem.torch_compat.cuda_kernels import INDUCTOR_LAUNCHER
from pytest_torchmem.torch_compat.dispatcher import registered_for
from pytest_torchmem.torch_compat.modes import never_compile, without_torch_function
from pytest_torchmem.virtual_gpu.import_hooks import after_import
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes
from pytest_torchmem.virtual_gpu.values.kernels import VirtualValues


def watch(values: VirtualValues, on_new_operators: Callable[[list[str]], None]) -> None:
    _watch_graphs(values.memory)
    _watch_libraries(on_new_operators)
    for module, launcher in (("triton.runtime.jit", "JITFunction"), INDUCTOR_LAUNCHER):
        # Importing it now would take seconds.
        after_import(module, partial(_watch_launcher, values, launcher))


def _after(owner: object, name: str, callback: Callable[..., None]) -> None:
    """Calls back with the arguments of each call of a method that has returned."""
    original = getattr(owner, name)

    @wraps(original)
    @never_compile
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    setattr(owner, name, method)


def _watch_launcher(values: VirtualValues, launcher: str, module: ModuleType) -> None:
    def launched(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        # Some of torch's own operators use Triton, and get their values like any other.
        if values.running.outermost is not None or kwargs.get("warmup"):
            return
        names = getattr(kernel, "arg_names", None) or kernel.fn.arg_names
        with without_torch_function():
            for name, value in (*zip(names, args, strict=False), *kwargs.items()):
                # A tensor descriptor, or a tensor that is reinterpreted, has a `base`.
                for one in value if isinstance(value, tuple) else (getattr(value, "base", value),):
                    # Only inductor's names say what a kernel writes to.
                    is_input = launcher != "JITFunction" and name.startswith("in_ptr")
                    if isinstance(one, torch.Tensor) and one.is_cuda and not is_input:
                        values.memory.spoil(one, overwritten=name.startswith("out_ptr"))

    _after(getattr(module, launcher), "run", launched)


def _watch_graphs(memory: DeviceBytes) -> None:
    """A replay runs no operator, so all that the capture wrote to is made up after each."""
    written: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
    graph_type = torch.cuda.CUDAGraph
    end_capture = graph_type.capture_end

    def begun(graph: object, /, *args: Any, **kwargs: Any) -> None:
        memory.captured = written[graph] = set()

    @wraps(end_capture)
    def capture_end(graph: torch.cuda.CUDAGraph) -> None:
        memory.captured = None  # Also if the capture has failed, and this raises.
        end_capture(graph)

    _after(graph_type, "capture_begin", begun)
    graph_type.capture_end = capture_end  # type: ignore[method-assign,assignment]
    _after(graph_type, "replay", lambda graph: memory.spoil_storages(written.get(graph, ())))


def _watch_libraries(on_new_operators: Callable[[list[str]], None]) -> None:
    """An extension such as torchvision's has operators, and often CPU kernels for them too."""
    known = set(registered_for("CUDA"))

    def loaded(*args: Any, **kwargs: Any) -> None:
        new = set(registered_for("CUDA")) - known
        known.update(new)
        on_new_operators(sorted(new))

    _after(type(torch.ops), "load_library", loaded)
