"""The virtual GPU as the recorder sees it: CUDA, with notes on where a real one may differ."""

import re
from collections.abc import Mapping, Sequence

import torch

from pytest_torchmem import notes
from pytest_torchmem.events import AllocatorState, Event, SourceLine
from pytest_torchmem.notes import Note
from pytest_torchmem.recording.devices.cuda import Cuda
from pytest_torchmem.recording.shared_profiler import PROFILER
from pytest_torchmem.text.tables import made_up_value
from pytest_torchmem.torch_compat.cuda_memory import call_on_init
from pytest_torchmem.torch_compat.profiler import EventFields, ProfilerEvent, ProfilerResults
from pytest_torchmem.virtual_gpu import library
from pytest_torchmem.virtual_gpu.compilers import inductor, triton_kernels
from pytest_torchmem.virtual_gpu.settings import VirtualGpuSettings
from pytest_torchmem.virtual_gpu.values import INDEX_FACTOR
from pytest_torchmem.virtual_gpu.values import install as values
from pytest_torchmem.virtual_gpu.values.kernels import VirtualValues

_CUDNN_LAYERS = (library.CONVOLUTION, library.ATTENTION, library.BATCH_NORM)


class VirtualCuda(Cuda):
    """Takes the place of `Cuda` in the shared profiler."""

    runs_kernels = False
    values: VirtualValues

    def __init__(self, name: str) -> None:
        super().__init__()
        self._opening_note = notes.VIRTUAL_GPU.format(gpu=name)
        self._reads_in_chunk: dict[SourceLine | None, None] = {}
        self.made_up_reads: dict[SourceLine | None, None] = {}
        """The lines that have read a made-up value, in order. The plugin clears it per test."""
        self._reserved_by_others: Mapping[str, int] = {}

    def start_test(self, reserved_by_others: Mapping[str, int]) -> None:
        """The cache was reset. What other tests still hold is left out of ``reserved``."""
        self._reserved_by_others = reserved_by_others
        self._cublas.clear()

    def on_made_up_read(self, line: SourceLine | None) -> None:
        self.made_up_reads[line] = self._reads_in_chunk[line] = None

    def start(self) -> None:
        super().start()
        self.take_notes()

    def stop(self, results: ProfilerResults) -> None:
        self.closing_events = self.take_notes()
        super().stop(results)

    def take_notes(self) -> list[Note]:
        """On what has happened since the last take."""
        reads, self._reads_in_chunk = self._reads_in_chunk, {}
        return [*map(_note_on, library.take_unmodelled_calls()), *map(made_up_value, reads)]

    def events_of(self, event: ProfilerEvent, fields: EventFields) -> Sequence[Event]:
        return self._without_others(super().events_of(event, fields))

    def opening_events(self, name: str) -> Sequence[Event]:
        return self._without_others(super().opening_events(name))

    def _without_others(self, events: Sequence[Event]) -> Sequence[Event]:
        if not (others := self._reserved_by_others):
            return events
        return [
            event._replace(reserved=max(0, event.reserved - others.get(event.device, 0)))
            if type(event) is AllocatorState
            else event
            for event in events
        ]


def _note_on(call: str) -> Note:
    if call == library.RNN:
        return notes.CUDNN_RNN
    if call in _CUDNN_LAYERS:
        return notes.CUDNN_WORKSPACE.format(operation=call.removeprefix("cuDNN "))
    return notes.UNMODELLED_CALL.format(call=call)


def install(settings: VirtualGpuSettings) -> VirtualValues:
    device = PROFILER.devices["cuda"] = VirtualCuda(settings.gpu.name)
    library.set_copy_limit(settings.value_limit * INDEX_FACTOR)
    # Not yet: once torch has been asked for its architectures, a forked child cannot use CUDA.
    call_on_init(lambda: library.set_kernel_version(_kernel_version(settings.gpu.capability)))
    # Before the values, which wrap the same launchers to see what they write to.
    inductor.install(settings.gpu)
    triton_kernels.install()
    device.values = values.install(settings.value_limit, device.on_made_up_read)
    return device.values


def _kernel_version(capability: tuple[int, int]) -> int:
    """The newest that the GPU can run. One that is too old for this torch gets the oldest."""
    compiled = [int(n) for n in re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    own = 10 * capability[0] + capability[1]
    return max((one for one in compiled if one <= own), default=min(compiled, default=own))


def installed_device() -> VirtualCuda:
    device = PROFILER.devices["cuda"]
    assert isinstance(device, VirtualCuda)
    return device
