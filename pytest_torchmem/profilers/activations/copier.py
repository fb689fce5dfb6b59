"""Copies what goes into layers and what comes out, from the tracer and with no hooks."""

from collections.abc import Container, Mapping
from types import FrameType

import torch
from torch import nn

from pytest_torchmem.events import LayerSetting
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.recording.tracing.frame_locals import call_arguments, first_argument
from pytest_torchmem.recording.tracing.tracer import FunctionHandlers, OnReturn
from pytest_torchmem.recording.tracking.containers import named_tensors
from pytest_torchmem.recording.tracking.layer_settings import settings_of
from pytest_torchmem.torch_compat.modes import without_dispatch_modes, without_functorch
from pytest_torchmem.torch_compat.tensors import unwrap
from pytest_torchmem.torch_compat.traced_functions import TracedFunction


class FirstStep:
    """Detects the second turn of a generation loop: an outermost layer with weights runs again.

    That counts only once the main model has run, since a pipeline may encode several prompts first.
    """

    def __init__(self, main: nn.Module) -> None:
        self._main = set(map(id, main.modules()))
        self._called: set[int] = set()
        self._has_begun = False

    def ends_with(self, outermost: nn.Module) -> bool:
        self._has_begun |= id(outermost) in self._main
        if not self._has_begun:
            return False
        is_repeat = id(outermost) in self._called
        self._called.add(id(outermost))
        is_only_model = len(self._called) == 1
        return is_repeat and (is_only_model or next(outermost.parameters(), None) is not None)


class LayerCopier:
    """Copies the inputs and outputs of the first call of each layer that is named in ``chosen``."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        chosen: Container[str],
        max_layers: int | None,
        first_step: FirstStep | None,
    ) -> None:
        self._names = {id(module): name for name, module in layers.items()}
        self._layers, self._chosen = layers, chosen
        self._max_layers, self._first_step = max_layers, first_step
        self._running: list[int] = []
        self._stopped = False
        self._called: set[str] = set()
        self.tensors: dict[str, torch.Tensor] = {}
        self.settings: dict[str, dict[str, LayerSetting]] = {}

    @property
    def is_full(self) -> bool:
        return len(self.settings) == self._max_layers

    def uncalled_leaves(self) -> list[str]:
        """The chosen layers that never ran. Containers are left out, as many never do."""
        uncalled = (n for n in self._layers if n in self._chosen and n not in self._called)
        return [name for name in uncalled if next(self._layers[name].children(), None) is None]

    def handlers_for(self, frame: FrameType, traced: TracedFunction | None) -> FunctionHandlers:
        if traced is TracedFunction.MODULE_CALL or frame.f_code.co_name == "forward":
            return FunctionHandlers([self._on_call])
        return FunctionHandlers()

    def _on_call(self, frame: FrameType) -> OnReturn | None:
        if self._stopped or self.is_full:
            return None
        module = first_argument(frame)
        name = self._names.get(id(module))
        # A forward under its own __call__ is the same call.
        if name is None or not isinstance(module, nn.Module) or self._running[-1:] == [id(module)]:
            return None
        if self._first_step and not self._running and self._first_step.ends_with(module):
            self._stopped = True
            return None
        inputs = None
        if name in self._chosen and name not in self._called:
            positional, keywords = call_arguments(frame)
            inputs = _copies(name, "in", dict(enumerate(positional[1:])) | keywords)
        self._called.add(name)
        self._running.append(id(module))

        def on_return(output: object) -> None:
            self._running.pop()
            # Layers count in the order in which they finish, so a limit keeps the earliest work.
            if inputs is not None and not self.is_full:
                outputs = [output] if isinstance(output, torch.Tensor) else output
                self.tensors |= inputs | _copies(name, "out", outputs)
                self.settings[name] = settings_of(module)

        return on_return


def _copies(layer: str, side: str, values: object) -> dict[str, torch.Tensor]:
    copies = {}
    # Selective checkpointing and torch.func's transforms must not see the copying either.
    with (
        PROFILER.excluded(),
        without_dispatch_modes(),
        without_functorch(),
        torch.inference_mode(False),
    ):
        for name, tensor in named_tensors(values, f"{layer}.{side}" if layer else side):
            plain = unwrap(tensor).detach()
            copies[name] = plain.clone() if plain.is_meta else plain.to("cpu", copy=True)
    return copies
