"""The recorder for ``profile_graph``."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

import torch
from torch import nn

from pytest_torchmem import notes
from pytest_torchmem.analysis.flops.rules import USER_RULES
from pytest_torchmem.recording.garbage_collection import pause_gc
from pytest_torchmem.recording.recorder import Recorder
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.fake.dispatch_mode import OperatorCall, RecordingMode
from pytest_torchmem.simulation.fake.event_log import EventLog
from pytest_torchmem.simulation.fake.fake_tensors import FakeTensors
from pytest_torchmem.simulation.fake.leaked_fakes import remove_leaked_fakes
from pytest_torchmem.simulation.fake.restore_state import holds_state
from pytest_torchmem.simulation.fake.storages import FakeStorages
from pytest_torchmem.simulation.patches.libraries import without_compilers


class GraphRecorder(Recorder):
    """In its block the model holds fake tensors. All the events stay in ``log``."""

    def __init__(
        self, model: nn.Module, inputs: object, on_operator: Callable[[OperatorCall], None]
    ) -> None:
        self._model, self._inputs = model, inputs
        self.log, self.fakes = EventLog(), FakeTensors()
        self._storages = FakeStorages(self.log.emit)
        self._mode = RecordingMode(self.log, self._storages, self.fakes, on_operator)
        super().__init__([model], self.log.emit, self._storages, USER_RULES)

    def _start(self, undo: ExitStack, to_track: Iterable[object]) -> None:
        undo.enter_context(without_compilers())
        undo.enter_context(self.fakes.swapped_into(self._model, self._inputs))
        undo.callback(pause_gc())
        undo.callback(self.storages.close)
        self.tracked.track([*to_track, *map(self.fakes.of, tensors_in(self._inputs, holds_state))])
        self._modes = undo.enter_context(ExitStack())
        self._modes.enter_context(self._mode.intercepting_composites())
        self._modes.enter_context(self._mode)

    def _finish(self) -> None:
        self._modes.close()  # Our last scan of the model is none of its operators.
        self.end_step()
        self.emit(notes.GRAPH_ESTIMATE)
        if elsewhere := sorted(self.fakes.devices - {"cpu", "meta"}):
            self.emit(notes.CPU_KERNELS.format(devices=" and ".join(elsewhere)))

    def run_backward(self, outputs: Sequence[torch.Tensor]) -> None:
        """As for the sum of all outputs that need a gradient."""
        outputs = [output for output in outputs if output.requires_grad]
        if outputs and torch.is_grad_enabled():
            self.log.log_all_nodes_of(outputs)
            torch.autograd.backward(outputs, [y.new_ones(()).expand_as(y) for y in outputs])

    def clean_up(self) -> None:
        """Call this after dropping all that the run computed."""
        self.fakes.forget()
        if not remove_leaked_fakes(self._storages.made, self.fakes.mode):
            self.emit(notes.LEAKED_FAKES)

    def layer_of(self, module: nn.Module) -> int | None:
        owner = self.tracked.find(module)
        return owner.layer if owner else None
