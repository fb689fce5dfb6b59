"""Stop memory and FLOP regressions in PyTorch code before they merge.

The names in ``__all__`` are the whole public API. They load on first use, because pytest imports
this package in every run and importing torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "ActivationCapture": "profilers.activations.capture",
    "Advice": "measurement",
    "DoesNotFit": "profilers.simulate",
    "Gpu": "gpus",
    "GraphNode": "profilers.graph.results",
    "GraphProfile": "profilers.graph.results",
    "Layer": "figures",
    "LayerProfile": "profilers.layers.profile",
    "LineProfile": "profilers.lines.profile",
    "Measurement": "measurement",
    "MeasurementError": "errors",
    "Scaling": "profilers.scaling",
    "Source": "measurement",
    "TorchmemFixture": "plugin.fixture",
    "capture_activations": "profilers.activations.capture",
    "measure": "profilers.measure",
    "measure_scaling": "profilers.scaling",
    "measure_steps": "profilers.measure",
    "profile_graph": "profilers.graph.profile",
    "profile_layers": "profilers.layers.profile",
    "profile_lines": "profilers.lines.profile",
    "register_flops": "profilers.register_flops",
    "simulate": "profilers.simulate",
    "use_virtual_gpu": "virtual_gpu.activation",
}

if TYPE_CHECKING:
    from pytest_torchmem.errors import MeasurementError as MeasurementError
    from pytest_torchmem.figures import Layer as Layer
    from pytest_torchmem.gpus import Gpu as Gpu
    from pytest_torchmem.measurement import Advice as Advice
    from pytest_torchmem.measurement import Measurement as Measurement
    from pytest_torchmem.measurement import Source as Source
    from pytest_torchmem.plugin.fixture import TorchmemFixture as TorchmemFixture
    from pytest_torchmem.profilers.activations.capture import ActivationCapture as ActivationCapture
    from pytest_torchmem.profilers.activations.capture import (
        capture_activations as capture_activations,
    )
    from pytest_torchmem.profilers.graph.profile import profile_graph as profile_graph
    from pytest_torchmem.profilers.graph.results import GraphNode as GraphNode
    from pytest_torchmem.profilers.graph.results import GraphProfile as GraphProfile
    from pytest_torchmem.profilers.layers.profile import LayerProfile as LayerProfile
    from pytest_torchmem.profilers.layers.profile import profile_layers as profile_layers
    from pytest_torchmem.profilers.lines.profile import LineProfile as LineProfile
    from pytest_torchmem.profilers.lines.profile import profile_lines as profile_lines
    from pytest_torchmem.profilers.measure import measure as measure
    from pytest_torchmem.profilers.measure import measure_steps as measure_steps
    from pytest_torchmem.profilers.register_flops import register_flops as register_flops
    from pytest_torchmem.profilers.scaling import Scaling as Scaling
    from pytest_torchmem.profilers.scaling import measure_scaling as measure_scaling
    from pytest_torchmem.profilers.simulate import DoesNotFit as DoesNotFit
    from pytest_torchmem.profilers.simulate import simulate as simulate
    from pytest_torchmem.virtual_gpu.activation import use_virtual_gpu as use_virtual_gpu
else:  # Hidden from type checkers, which would otherwise accept any name from this package.
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
