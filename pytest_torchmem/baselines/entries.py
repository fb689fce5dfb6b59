"""What a baseline keeps of a measurement, and where."""

import platform
import re
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from pytest_torchmem.baselines.revisions import REVISION, REVISION_KEY
from pytest_torchmem.events import STATE_ROLES
from pytest_torchmem.figures import FIGURES, IN_BASELINES, PER_LAYER
from pytest_torchmem.measurement import (
    Measurement,
    Source,
    across_layers,
    curves_of,
    depends_on,
    figures_of,
    setup_of,
)
from pytest_torchmem.text.tables import shorten
from pytest_torchmem.virtual_gpu.activation import active_settings

BY_LINE = ("activations", "peak", "retained", "leak", "flops")
"""The figures that an entry keeps by line. Its layers tell enough about the others."""
POSITION_SETTING = re.compile(r"(layer|block)_?(idx|index|id|num|number)")
"""A setting that only repeats a layer's name, and would keep equal layers from sharing a row."""
_LONGEST_TEXT, _NEGLIGIBLE = 48, 1000
_STATE = {f"({role.value})": role.value for role in STATE_ROLES}


class EntryKey(NamedTuple):
    """An entry's place within its file."""

    test: str
    measurement: str
    device: str


class LayerEntry(NamedTuple):
    """What a baseline keeps of one layer."""

    class_name: str
    settings: dict[str, Any]
    amounts: dict[str, int]
    """Figures and ``calls``. Zeros are left out, which keeps a line short enough to read."""


class FirstCall(NamedTuple):
    """What only the first run of a test did, such as filling a cache."""

    figure: str
    lines: dict[str, int]
    """What each source line that only this run had added to that figure."""
    extra: dict[str, int]
    """How much more than the other runs it had of each figure."""


class Entry(NamedTuple):
    """The baseline of one measurement on one device."""

    figures: dict[str, int]
    layers: dict[str, LayerEntry]
    environment: dict[str, str]
    automatic: bool = False
    """Made by ``--torchmem-all``, so a run without that flag knows nothing about it."""
    runs: int = 1
    """Over how many runs the next two were found. Without those, it is 1."""
    ranges: dict[str, tuple[int, int]] = {}  # noqa: RUF012
    """The least and the most that is allowed of each figure that varies."""
    first_call: FirstCall | None = None
    degrees: dict[str, int] = {}  # noqa: RUF012
    """From ``measure_scaling``: the highest power of n in each figure."""
    setup: dict[str, str] = {}  # noqa: RUF012
    """Its inputs, modes, optimizers and kernels."""
    lines: dict[str, dict[str, int]] | None = None
    """What each line adds to the figures, by `line_key`. ``None`` in an entry of format 1 or 2,
    of which the setup is not known either."""
    conflict: bool = False
    """Two branches have changed it differently, so the merged code needs a new measurement."""

    def range_of(self, figure: str) -> tuple[int, int]:
        amount = self.figures.get(figure, 0)
        return self.ranges.get(figure, (amount, amount))

    @property
    def may_be_absent(self) -> bool:
        """Whether some of the recorded runs had nothing to measure."""
        return self.runs > 1 and self.range_of("peak")[0] == 0


def file_for(test_file: str) -> str:
    """``tests/test_net.py`` has its baselines in ``tests/test_net.json``."""
    return f"{test_file.removesuffix('.py')}.json"


def device_kind(measurement: Measurement) -> str:
    """The device without its index, so that all of a machine's GPUs share one baseline."""
    kind, _, index = measurement.device.partition(":")
    if kind == "simulated" or not index.isdigit():
        return measurement.device
    return _kind_of_cuda() if kind == "cuda" else kind


def _kind_of_cuda() -> str:
    return f"virtual:{settings.gpu.name}" if (settings := active_settings()) else "cuda"


def is_predicted(device: str) -> bool:
    return device.startswith(("simulated:", "virtual:"))


def needs_gpu(device: str) -> bool:
    """Whether only some runs have the device. That includes a virtual GPU."""
    return device != "cpu" and not device.startswith("simulated:")


def is_available(device: str) -> bool:
    """Whether a test of this process could have used the device."""
    if device.startswith("virtual:") or (device == "cuda" and active_settings()):
        return device == _kind_of_cuda()
    backend = getattr(sys.modules.get("torch"), device, None)
    return not needs_gpu(device) or bool(getattr(backend, "is_available", bool)())


@cache
def environment() -> dict[str, str]:
    facts = {"platform": f"{sys.platform}-{platform.machine()}"}
    with suppress(metadata.PackageNotFoundError):
        facts["torch"] = metadata.version("torch")
    return facts


def entry_of(measurement: Measurement, *, automatic: bool) -> Entry:
    layers = {
        name: LayerEntry(
            layer.class_name,
            {k: v for k, v in layer.settings.items() if not POSITION_SETTING.fullmatch(k)},
            {key: n for key, n in figures_of(layer, (*PER_LAYER, "calls")).items() if n},
        )
        for name, layer in measurement.layers.items()
    }
    device = device_kind(measurement)
    is_real_gpu = needs_gpu(device) and not is_predicted(device)
    kept = (name for name in IN_BASELINES if FIGURES[name].in_baselines is True or not is_real_gpu)
    facts = {**depends_on(measurement), **environment(), REVISION_KEY: str(REVISION)}
    figures = figures_of(measurement, kept)
    degrees = {name: one.degree for name, one in curves_of(measurement).items() if name in figures}
    setup, lines = dict(setup_of(measurement)), _lines_of(measurement, figures)
    return Entry(figures, layers, facts, automatic, degrees=degrees, setup=setup, lines=lines)


def _lines_of(measurement: Measurement, figures: Mapping[str, int]) -> dict[str, dict[str, int]]:
    lines: dict[str, dict[str, int]] = {}
    for figure in BY_LINE:
        amounts: Counter[str] = Counter()
        for source in across_layers(measurement.sources.get(figure, ())):
            if not state_in(source):
                amounts[line_key(source)] += source.amount
        for key, amount in amounts.items():
            if not is_negligible(amount, figures[figure]):
                lines.setdefault(key, {})[figure] = amount
    return lines


def line_key(source: Source) -> str:
    """Without a file or a line number, so that it stays the same when other lines are edited."""
    return f"{source.operator}: {shorten(source.text, _LONGEST_TEXT)}".removesuffix(": ")


def is_negligible(amount: int, whole: int) -> bool:
    """An entry leaves out a line that adds so little."""
    return amount * _NEGLIGIBLE < whole


def state_in(source: Source) -> str | None:
    """For weights and the like that are older than the block, the figure that has them."""
    return _STATE.get(source.operator)
