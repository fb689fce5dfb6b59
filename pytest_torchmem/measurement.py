"""The result of measuring a block."""

import linecache
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytest_torchmem.curves import Curve
from pytest_torchmem.deferred import Deferred, is_complete
from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.events import Role, SourceLine
from pytest_torchmem.figures import FIGURES, Figures, Layer, unit_of
from pytest_torchmem.layer_table import layer_lines
from pytest_torchmem.notes import Note
from pytest_torchmem.text.tables import note_lines, short_path, shorten, table, wrap
from pytest_torchmem.text.units import BYTES, Unit

_ROWS_IN_STR = 8

BANDS = (*(role.value for role in Role), "activations", "temporaries")
"""The kinds of memory that a timeline shows."""


class MeasureOptions(NamedTuple):
    """Extra work that the plugin can ask of a measurement. Each slows it down."""

    timeline: bool = False
    """Keep memory over the step, for the HTML report's chart."""
    precise_rss: bool = False
    """Release free memory before each step, and read ``rss`` often."""
    sends_advice: bool = False
    """A child process sends its parent the events from which advice is worked out."""


class HolderRequest(NamedTuple):
    """How the plugin asks for holders. It must be at once: the test's variables end with it."""

    is_needed: Callable[["Measurement"], bool]
    variables: Callable[[], Mapping[str, object]]
    """Those of the test that may be on no stack, such as its fixtures."""


class TimelinePoint(NamedTuple):
    traffic: int
    """The bytes allocated and freed since the step began."""
    phase: str
    amounts: tuple[int, ...]
    """The bytes alive in each of `BANDS`."""


@dataclass(frozen=True)
class Source:
    """What one operator, on one line, in one layer, adds to a figure."""

    amount: int
    count: int
    operator: str
    layer: str | None
    filename: str | None
    lineno: int | None
    _caller: SourceLine | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def text(self) -> str:
        if self.filename is None or self.lineno is None:
            return ""
        return linecache.getline(self.filename, self.lineno).strip()


@dataclass(frozen=True)
class Advice:
    """One way to lower ``peak``, by ``saves`` bytes if it alone is followed."""

    code: str
    saves: int
    text: str


class HeldTensors(NamedTuple):
    """Something of the user's that keeps tensors alive after the block."""

    path: str
    """From a variable to the newest of them, such as ``trainer.history[3].logits``."""
    source: Source
    """Where the most of them were made."""
    through_graph: bool
    """That tensor keeps others alive, which its autograd graph has saved."""
    stored_at: SourceLine | None
    """The user's line that seems to put them there."""


@dataclass(frozen=True, repr=False)
class _Named(Deferred):
    """A base class, so that these come before the figures among `Measurement`'s arguments."""

    name: str
    device: str


@dataclass(frozen=True, repr=False)
class Measurement(Figures, _Named):
    """The figures of a block, in bytes and FLOPs. A figure that does not apply is ``None``."""

    headroom: int | None
    layers: Mapping[str, Layer]
    sources: Mapping[str, tuple[Source, ...]]
    devices: Mapping[str, "Measurement"]
    uncounted: tuple[str, ...]
    notes: tuple[Note, ...]
    _timeline: tuple[TimelinePoint, ...] = field(default=(), compare=False, kw_only=True)
    _depends_on: Mapping[str, str] = field(default_factory=dict, compare=False, kw_only=True)
    _setup: Mapping[str, str] | None = field(default=None, compare=False, kw_only=True)
    _curves: Mapping[str, Curve] | None = field(default=None, compare=False, kw_only=True)
    _held: tuple[HeldTensors, ...] | None = field(default=None, compare=False, kw_only=True)
    _advisor: Callable[[], tuple[Advice, ...]] | None = field(
        default=None, compare=False, kw_only=True
    )

    @property
    def advice(self) -> tuple[Advice, ...]:
        """Ways to lower ``peak``, largest first. They are worked out on first use."""
        if not is_complete(self):
            raise MeasurementError("'advice' is not known until the measured block has ended.")
        return self._advisor() if self._advisor else ()

    def __repr__(self) -> str:
        if not is_complete(self):
            return super().__repr__()
        return f"<Measurement {self.name!r}: peak {unit_of('peak').format(self.peak)}>"

    def __str__(self) -> str:
        if not is_complete(self):
            return repr(self)
        rows = [(name, unit_of(name).format(n), f"{n:,}") for name, n in figures_of(self).items()]
        parts = [table(rows, "<>>", [f"{self.name} on {self.device}", "", "exactly"])]
        if self.layers:
            parts.append(layer_lines(self.layers, _ROWS_IN_STR))
        if largest := across_layers(self.sources["peak"])[:_ROWS_IN_STR]:
            parts.append(["largest tensors at the peak", *source_lines(largest, unit_of("peak"))])
        parts.append(note_lines(self.notes))
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def figures_of(result: Measurement | Layer, names: Iterable[str] = FIGURES) -> dict[str, int]:
    """Those of the named figures that are not ``None``."""
    return {name: amount for name in names if (amount := getattr(result, name)) is not None}


def across_layers(sources: Iterable[Source]) -> list[Source]:
    """Merges the sources of each operator and line, and puts the largest first."""
    merged: dict[tuple[object, ...], Source] = {}
    for source in sources:
        key = source.operator, source.filename, source.lineno
        if known := merged.get(key):
            amount, count = known.amount + source.amount, known.count + source.count
            source = replace(known, amount=amount, count=count)
        merged[key] = source
    return sorted(merged.values(), key=lambda source: -source.amount)


def timeline_of(measurement: Measurement) -> tuple[TimelinePoint, ...]:
    """Empty unless an HTML report was asked for."""
    return measurement._timeline


def depends_on(measurement: Measurement) -> Mapping[str, str]:
    """The facts about this machine by which torch chose kernels that give other figures."""
    return measurement._depends_on


def setup_of(measurement: Measurement) -> Mapping[str, str]:
    """Its inputs, modes, optimizers and kernels."""
    return measurement._setup or {}


def curves_of(measurement: Measurement) -> Mapping[str, Curve]:
    """By figure. Empty unless it is from ``measure_scaling``."""
    return measurement._curves or {}


def held_in(measurement: Measurement) -> tuple[HeldTensors, ...] | None:
    """``None`` unless they were searched for, which is done only for a test that will fail."""
    return measurement._held


def without_advice(measurement: Measurement) -> Measurement:
    """Without the events that it keeps for that, which are most of its size."""
    devices = {name: without_advice(one) for name, one in measurement.devices.items()}
    return replace(measurement, devices=devices, _advisor=None)


def caller_of(source: Source) -> SourceLine | None:
    """For a line of an installed library, the user's own line that has led to it."""
    return source._caller


def source_lines(sources: Iterable[Source], unit: Unit) -> list[str]:
    rows = [
        (
            unit.format(source.amount),
            source.operator + (f" x{source.count}" if source.count > 1 else ""),
            f"{short_path(source.filename)}:{source.lineno}" if source.filename else "",
            shorten(source.text, 100),
        )
        for source in sources
    ]
    return table(rows, "><<<")


def advice_lines(advice: Iterable[Advice], width: int) -> list[str]:
    lines = []
    for one in advice:
        saving = f"{BYTES.format(one.saves)} less peak: " if one.saves else ""
        lines += wrap(f"{saving}{one.text} [{one.code}]", width, "  ")
    return ["advice, each if followed alone", *lines] if lines else []
