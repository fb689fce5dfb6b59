"""``profile_lines``."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType

from pytest_torchmem import notes
from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.deferred import Deferred, is_complete, single_use
from pytest_torchmem.notes import Note
from pytest_torchmem.profilers.lines.costs import LineChange, LineCosts, MemoryChange
from pytest_torchmem.profilers.lines.sampler import TRACE_EVENTS, LineSampler
from pytest_torchmem.profilers.patterns import Patterns, matches, parse_patterns
from pytest_torchmem.profilers.simulate import refuse_in_simulation
from pytest_torchmem.recording.process_memory import NvmlReader
from pytest_torchmem.recording.profiler.recorder import ProfilerRecorder
from pytest_torchmem.recording.tracing import frames
from pytest_torchmem.recording.tracing.tracer import Tracer
from pytest_torchmem.text.suggestions import suggest
from pytest_torchmem.text.tables import note_lines, short_path, shorten, table
from pytest_torchmem.text.units import BYTES

_ROWS_IN_STR = 15


@dataclass(frozen=True, repr=False)
class LineProfile(Deferred):
    """Memory gained by source line. ``total`` adds up growth only; ``net`` counts releases too."""

    sequential: tuple[LineChange, ...]
    cumulative: tuple[LineChange, ...]
    total: MemoryChange
    net: MemoryChange
    notes: tuple[Note, ...]

    def table(self, *, sequential: bool = False) -> str:
        """The largest cumulative rows, or all sequential ones."""
        shown = self.sequential if sequential else self.cumulative[:_ROWS_IN_STR]
        columns = [name for name, amount in vars(self.net).items() if amount is not None]

        def cells(change: MemoryChange, place: str, text: str) -> list[str]:
            return [*(BYTES.format_change(getattr(change, name)) for name in columns), place, text]

        rows = [
            cells(row, f"{shorten(short_path(row.filename), 40)}:{row.lineno}", row.text[:100])
            for row in shown
        ]
        rows += [cells(self.total, "total", "growth only"), cells(self.net, "net", "")]
        lines = table(rows, ">" * len(columns) + "<<", [*columns, "line", ""])
        if not sequential and len(shown) < len(self.cumulative):
            lines.insert(-2, f"and {len(self.cumulative) - len(shown)} more in .cumulative")
        return "\n".join(lines + note_lines(self.notes))

    def __str__(self) -> str:
        return self.table() if is_complete(self) else repr(self)


def profile_lines(
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    gpus: int | Iterable[int] | None = None,
    events: str | Iterable[str] = "line",
) -> AbstractContextManager[LineProfile]:
    """Charge each line of the ``with`` block with the memory gained until the next traced one.

    ``include`` and ``exclude`` take the names of Python modules and packages. ``gpus`` has torch's
    device indices, and ``events`` any of ``"line"``, ``"call"`` and ``"return"``.
    """
    refuse_in_simulation("profile_lines")
    included, excluded = parse_patterns(include, "include"), parse_patterns(exclude, "exclude")

    def is_traced(frame: FrameType) -> bool:
        name = frames.module_name(frame)
        if matches(name, ["pytest_torchmem", *excluded]):
            return False
        return frames.is_user_code(frame) if include is None else matches(name, included)

    return _profile(is_traced, _parse_events(events), _parse_gpus(gpus))


def _parse_events(events: str | Iterable[str]) -> set[str]:
    words = re.findall(r"[^\s,]+", events) if isinstance(events, str) else map(str, events)
    chosen = {word.strip().casefold() for word in words}
    for word in chosen or [""]:
        if word not in TRACE_EVENTS:
            raise ValueError(f"there is no event named {word!r}. {suggest(word, TRACE_EVENTS)}")
    return chosen


def _parse_gpus(gpus: int | Iterable[int] | None) -> list[int] | None:
    if gpus is None:
        return None
    chosen = list(gpus) if isinstance(gpus, Iterable) else [gpus]
    if not all(type(index) is int and index >= 0 for index in chosen):
        raise ValueError(f"gpus takes device indices, such as [0, 1], not {gpus!r}.")
    return sorted(set(chosen))


@single_use
def _profile(
    is_traced: Callable[[FrameType], bool], events: set[str], chosen_gpus: list[int] | None
) -> Iterator[LineProfile]:
    analysis, nvml = Analysis(flops=False), NvmlReader(chosen_gpus)
    recorder = ProfilerRecorder((), analysis.feed, None, (), lines=False, precise_rss=True)
    costs, sampler = LineCosts(analysis), LineSampler(is_traced, events, nvml, recorder.emit)
    tracer = Tracer(sampler.handlers_for)

    def build() -> LineProfile:
        rows = costs.sequential()
        applies = {
            notes.NO_NVML: bool(chosen_gpus) and costs.gpu_field is None,
            notes.WHOLE_GPU: costs.gpu_field == "gpu_total",
            notes.NOTHING_TRACED: not rows,
        }
        found = (*analysis.all_notes(), *(note for note in applies if applies[note]))
        total, net = costs.add_up(rows, growth_only=True), costs.add_up(rows)
        return LineProfile(rows, costs.by_line(rows), total, net, found)

    with nvml.opened(), recorder.with_result(LineProfile, build) as profile:
        tracer.start(sampler.on_running)
        try:
            yield profile
        finally:
            tracer.stop()
            sampler.sample(None)
        tracer.raise_if_failed()
