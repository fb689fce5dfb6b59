"""``profile_layers``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import nn

from pytest_torchmem.analysis.analysis import Analysis
from pytest_torchmem.analysis.flops.registry import USER_RULES, needs_shapes
from pytest_torchmem.deferred import Deferred, is_complete, single_use
from pytest_torchmem.notes import Note
from pytest_torchmem.profilers.layers.costs import LayerCosts
from pytest_torchmem.profilers.layers.rows import ProfileRow
from pytest_torchmem.profilers.patterns import Patterns, select_layers
from pytest_torchmem.profilers.simulate import refuse_in_simulation
from pytest_torchmem.recording.profiler.recorder import ProfilerRecorder
from pytest_torchmem.text.tables import layer_label, note_lines, shorten, table
from pytest_torchmem.text.units import BYTES, FLOPS

_LABEL_WIDTH = 44


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


_COLUMNS: dict[str, Callable[[ProfileRow], str | None]] = {
    "calls": lambda row: str(row.calls or ""),
    "self CPU": lambda row: _seconds(row.self_cpu_time),
    "CPU": lambda row: _seconds(row.cpu_time),
    "backward": lambda row: _seconds(row.backward.cpu_time) if row.backward.cpu_time else None,
    "self device": lambda row: _seconds(t) if (t := row.self_device_time) else None,
    "device": lambda row: _seconds(t) if (t := row.device_time) else None,
    "self memory": lambda row: BYTES.format(row.self_cpu_memory),
    "memory": lambda row: BYTES.format(row.cpu_memory),
    "self device memory": lambda row: BYTES.format(n) if (n := row.self_device_memory) else None,
    "device memory": lambda row: BYTES.format(n) if (n := row.device_memory) else None,
    "flops": lambda row: FLOPS.format(row.flops) if row.flops else None,
}


@dataclass(frozen=True, repr=False)
class LayerProfile(Deferred):
    """Costs by layer. The layers' ``self_`` figures and ``outside`` add up to ``total``."""

    layers: Mapping[str, ProfileRow]
    outside: ProfileRow
    total: ProfileRow
    uncounted: tuple[str, ...]
    notes: tuple[Note, ...]

    def table(self, operators: int = 1) -> str:
        """``operators`` is how many levels of them to show under each layer; ``False`` for none."""
        rows: list[tuple[str, ProfileRow]] = []
        for name, row in self.layers.items():
            parts = name.split(".")
            above = [p for n in range(len(parts)) if (p := ".".join(parts[:n])) in self.layers]
            above = above if name else []
            own = name.removeprefix(f"{above[-1]}.") if above else name
            rows += _tree(layer_label(own, str(row.class_name)), row, len(above), operators)
        rows += [*_tree("(outside)", self.outside, 0, operators), ("total", self.total)]
        columns = {title: [cell(row) for _, row in rows] for title, cell in _COLUMNS.items()}
        columns = {title: cells for title, cells in columns.items() if any(cells)}
        cells = [
            [shorten(label, _LABEL_WIDTH), *(column[index] or "" for column in columns.values())]
            for index, (label, _) in enumerate(rows)
        ]
        lines = table(cells, "<" + ">" * len(columns), ["layer", *columns])
        return "\n".join(lines + note_lines(self.notes))

    def __str__(self) -> str:
        return self.table() if is_complete(self) else repr(self)


def _tree(label: str, row: ProfileRow, depth: int, levels: int) -> Iterator[tuple[str, ProfileRow]]:
    # tabulate strips leading spaces.
    yield "| " * depth + label, row
    if levels > 0:
        for name, operator in row.operators.items():
            short_name = name.removeprefix("torch::autograd::")
            yield from _tree(short_name, operator, depth + 1, levels - 1)


def profile_layers(
    model: nn.Module, *, paths: Patterns = None, enabled: bool = True
) -> AbstractContextManager[LayerProfile]:
    """Time, memory and FLOPs of the model's layers and their operators, in the ``with`` block.

    ``paths`` selects layers, with all that is under them, by name or shell-style pattern.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"profile_layers takes an nn.Module, not a {type(model).__name__}.")
    refuse_in_simulation("profile_layers")
    names = [name for name, _ in model.named_modules()]
    chosen = None if paths is None else select_layers(names, paths, "paths")
    analysis = Analysis(flops=True, keeps=0)
    recorder = ProfilerRecorder(
        [model], analysis.feed, needs_shapes, USER_RULES, lines=False, times=True
    )
    return _profile(analysis, recorder if enabled else None, chosen)


@single_use
def _profile(
    analysis: Analysis, recorder: ProfilerRecorder | None, chosen: set[str] | None
) -> Iterator[LayerProfile]:
    costs = LayerCosts(analysis)

    def build() -> LayerProfile:
        return LayerProfile(*costs.rows(chosen), analysis.uncounted, analysis.all_notes())

    with recorder.with_result(LayerProfile, build) if recorder else nullcontext(build()) as profile:
        yield profile
