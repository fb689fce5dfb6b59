"""Works out the verdict, once the program has ended or been stopped."""

import pickle
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from pytest_torchmem import notes
from pytest_torchmem.baselines.entries import entry_of
from pytest_torchmem.checks.blame import folded, layer_shares
from pytest_torchmem.checks.comparison import Comparison, Status, overall
from pytest_torchmem.checks.report_details import ReportDetails, details_of, with_text
from pytest_torchmem.gpus import GPUS, Gpu, cublas_workspace
from pytest_torchmem.measurement import BANDS, Measurement, Source, timeline_of
from pytest_torchmem.notes import Note
from pytest_torchmem.programs.allocator.history import AllocatorHistory, DeviceHistory
from pytest_torchmem.programs.allocator.replay import Replayer
from pytest_torchmem.programs.allocator.trace import Trace, interpolation
from pytest_torchmem.programs.inside.program_notes import program_notes
from pytest_torchmem.programs.inside.step_analysis import StepAnalysis
from pytest_torchmem.programs.run_folder import RunRequest
from pytest_torchmem.programs.verdict import FirstOutOfMemory, Growth, Verdict
from pytest_torchmem.recording.tracing.frames import is_user_code
from pytest_torchmem.text.units import BYTES
from pytest_torchmem.torch_compat.whole_program import stop_history
from pytest_torchmem.virtual_gpu import library

_THREADS_WITH_CUBLAS = 2
_NEGLIGIBLE = 1000  # Times smaller than the GPU.
_LAYERS_KEPT = 20


class ProgramFacts(NamedTuple):
    """What is known of the process as a whole."""

    steps: int
    was_stopped: bool
    error: BaseException | None
    """The exception that has ended it."""
    least_capability: tuple[int, int]
    notes: Sequence[Note]


class _Need(NamedTuple):
    """What one device needs."""

    fits: bool
    needed: int
    ordinal: int
    reserved: int
    is_exact: bool
    was_refused: bool
    """torch raised OutOfMemoryError in spite of the overdraft."""


@dataclass(frozen=True)
class VerdictBuilder:
    """Its replays disturb the allocator, so the program must not go on afterwards."""

    gpu: Gpu
    request: RunRequest
    analysis: StepAnalysis
    facts: ProgramFacts

    @property
    def _usable(self) -> int:
        return self.gpu.usable or 0

    def build(self, history: AllocatorHistory) -> Verdict | None:
        """``None`` if the process has allocated nothing."""
        stop_history()
        used = {index: one for index, one in history.devices.items() if one.trace.sizes}
        # Before the first replay, which resets these on every device.
        reserved = {index: library.most_charged(index) for index in used}
        needs = [self._need(index, one.trace, reserved[index]) for index, one in used.items()]
        refused = [index for index, one in history.devices.items() if one.first_too_large]
        needs += [_Need(False, 0, index, 0, True, True) for index in refused if index not in used]
        if not needs:
            return None
        need = max(needs, key=lambda one: (not one.fits, one.needed))
        return self._verdict(need, history.devices[need.ordinal])

    def _need(self, index: int, trace: Trace, reserved: int) -> _Need:
        stats, usable = torch.cuda.memory_stats(index), self._usable
        was_refused = stats["num_ooms"] > 0
        fits = reserved <= usable and not was_refused
        if was_refused or self.facts.error is not None:
            return _Need(fits, reserved, index, reserved, True, was_refused)
        replayer = Replayer(index)
        is_exact = replayer.most_reserved(trace, usable, to_the_end=True) == reserved
        needed = reserved
        if is_exact:
            too_small = min(stats["requested_bytes.all.peak"], reserved) - 1 if fits else usable
            needed = replayer.least_limit(trace, too_small, reserved)
        return _Need(fits, needed, index, reserved, is_exact, False)

    def _verdict(self, need: _Need, history: DeviceHistory) -> Verdict:
        device, request = f"cuda:{need.ordinal}", history.first_too_large or 0
        fullest_step, measured = self.analysis.measurement(device)
        needed = need.needed
        if need.was_refused:
            needed = max(needed, torch.cuda.memory_allocated(need.ordinal) + request, measured.peak)
        found = [*measured.notes, *self._notes(need, device)]
        measured = replace(
            measured,
            reserved=need.reserved if need.fits else needed,
            headroom=self._usable - needed,
            notes=program_notes(found, self.analysis.host_weights(device)),
        )
        can_replay = need.is_exact and not need.was_refused and self.facts.error is None
        replayer = Replayer(need.ordinal) if can_replay else None
        return Verdict(
            gpu=self.gpu.name,
            device=device,
            fits=need.fits,
            needed=needed,
            available=self._usable,
            was_followed=not need.was_refused,
            ended_by_running_out=need.was_refused and bool(_out_of_memory_in(self.facts.error)),
            out_of_memory=None if need.fits else self._out_of_memory(device, request),
            smallest_gpu=None if need.was_refused else self._smallest(need, history, replayer),
            steps=self.facts.steps,
            was_stopped=self.facts.was_stopped,
            fullest_step=fullest_step,
            kinds=_kinds(measured, needed),
            details=_details(measured, advice=not need.fits and self.facts.error is None),
            growth=self._growth(history.trace, measured, replayer),
        )

    def _notes(self, need: _Need, device: str) -> Iterator[Note]:
        if not (need.fits or need.was_refused):
            yield notes.PAST_OUT_OF_MEMORY
        if not need.is_exact:
            yield notes.NEED_ESTIMATED
        if (growth := self.analysis.growth_per_step(device)) * _NEGLIGIBLE > self._usable:
            yield notes.STILL_GROWING.format(size=BYTES.format(growth))
        yield from self.facts.notes

    def _out_of_memory(self, device: str, request: int) -> FirstOutOfMemory | None:
        if found := self.analysis.ran_out(device, request):
            step, source = found
            return FirstOutOfMemory(with_text(source), source.layer, step)
        if not (error := _out_of_memory_in(self.facts.error)):
            return None
        lines = [one for one in traceback.walk_tb(error.__traceback__) if is_user_code(one[0])]
        place = (lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else (None, None)
        return FirstOutOfMemory(with_text(Source(request, 1, "", None, *place)), None, "")

    def _smallest(
        self, need: _Need, history: DeviceHistory, replayer: Replayer | None
    ) -> str | None:
        sized = [gpu for gpu in GPUS.values() if gpu.memory is not None]
        for gpu in sorted(sized, key=lambda gpu: (gpu.usable, gpu != self.gpu)):
            extra = max(0, cublas_workspace(gpu) - cublas_workspace(self.gpu))
            room = (gpu.usable or 0) - extra * _THREADS_WITH_CUBLAS
            if gpu == self.gpu:
                would_do = need.fits
            else:
                would_do = gpu.capability >= self.facts.least_capability and room >= need.needed
                would_do = would_do and (replayer is None or replayer.fits(history.trace, room))
            if would_do:
                return gpu.name
        return None

    def _growth(self, trace: Trace, measured: Measurement, replayer: Replayer | None) -> Growth:
        number, largest = self.request.number, None
        if replayer and number is not None and self.request.traces is not None:
            folder = Path(self.request.traces)
            traces = {int(path.name): pickle.loads(path.read_bytes()) for path in folder.iterdir()}
            (folder / str(number)).write_bytes(pickle.dumps(trace))
            if trace_at := interpolation(traces | {number: trace}, number):
                largest = replayer.largest_number(trace_at, self._usable, number)
        state = measured.weights + (measured.optimizer or 0)
        return Growth(sum(set(trace.sizes)), state + (measured.activations or 0), largest)


def _out_of_memory_in(error: BaseException | None) -> BaseException | None:
    """The exception itself, or one that it was raised in answer to."""
    while error is not None and not isinstance(error, torch.OutOfMemoryError):
        error = error.__context__
    return error


def _kinds(measured: Measurement, needed: int) -> dict[str, int]:
    at_peak = max((point.amounts for point in timeline_of(measured)), key=sum)
    kinds = dict(zip(BANDS, at_peak, strict=True)) | {"workspace": measured.workspace or 0}
    return kinds | {"fragmentation": max(0, needed - sum(kinds.values()))}


def _details(measured: Measurement, *, advice: bool) -> ReportDetails:
    entry = entry_of(measured, automatic=False)
    compared = Comparison(
        measured, entry, None, [overall(Status.UNCOMPARED, entry)], measured.notes
    )
    details = details_of(compared, (), advice=advice)
    if largest := details.largest.get("peak"):
        layers = folded(layer_shares("peak", None, entry))
        more = len(layers[_LAYERS_KEPT:])
        details.largest["peak"] = largest._replace(layers=layers[:_LAYERS_KEPT], more_layers=more)
    return details
