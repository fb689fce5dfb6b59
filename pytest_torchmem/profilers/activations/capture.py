"""``capture_activations``."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

from pytest_torchmem import notes
from pytest_torchmem.deferred import Deferred, complete, is_complete, pending, single_use
from pytest_torchmem.events import LayerSetting
from pytest_torchmem.notes import Note
from pytest_torchmem.profilers.activations.copier import FirstStep, LayerCopier
from pytest_torchmem.profilers.patterns import Patterns, matches, parse_patterns, select_layers
from pytest_torchmem.profilers.simulate import refuse_in_simulation
from pytest_torchmem.recording.tracing.tracer import Tracer
from pytest_torchmem.recording.tracking.containers import contents
from pytest_torchmem.recording.tracking.storages import size_of
from pytest_torchmem.text.tables import note_lines, shorten, table
from pytest_torchmem.text.units import BYTES

_ROWS_IN_STR = 10
# Deep enough for pipeline.stages[0].model, yet short of all that a logger can reach.
_DEEPEST = 4


@dataclass(frozen=True, repr=False, eq=False)
class ActivationCapture(Deferred):
    """Copies from each layer's first call, named like ``"fc1.in.0"`` and ``"fc1.out.0"``."""

    tensors: Mapping[str, torch.Tensor]
    settings: Mapping[str, Mapping[str, LayerSetting]]
    notes: tuple[Note, ...]

    def largest(self, count: int | None = _ROWS_IN_STR) -> list[tuple[str, int]]:
        """Names and bytes; ``None`` lists all."""
        sizes = [(name, size_of(tensor)) for name, tensor in self.tensors.items()]
        return sorted(sizes, key=lambda pair: -pair[1])[:count]

    def save(self, path: str | os.PathLike[str], *, max_size: str | int | None = "1 GiB") -> None:
        """Write ``tensors`` with ``torch.save``, unless they take more than ``max_size``."""
        size = sum(size for _, size in self.largest(None))
        if max_size is not None and size > (limit := BYTES.parse(max_size)):
            taken, allowed = BYTES.format_pair(size, limit)
            raise ValueError(
                f"nothing was saved: the tensors take {taken}, and max_size is {allowed}. "
                "Raise it, or capture less with include, exclude or max_layers."
            )
        torch.save(dict(self.tensors), path)

    def __str__(self) -> str:
        if not is_complete(self):
            return repr(self)
        sizes = self.largest(None)
        rows = []
        for name, size in sizes[:_ROWS_IN_STR]:
            tensor = self.tensors[name]
            shape = "nested" if tensor.is_nested else str(list(tensor.shape))
            dtype = str(tensor.dtype).removeprefix("torch.")
            rows.append((shorten(name, 50), shape, dtype, BYTES.format(size)))
        total = BYTES.format(sum(size for _, size in sizes))
        lines = table(rows, "<<<>", ["largest tensors", "shape", "dtype", "size"]) if rows else []
        lines.append(f"tensors: {len(sizes)}, layers: {len(self.settings)}, in all: {total}")
        return "\n".join(lines + note_lines(self.notes))


def capture_activations(
    model: object,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    max_layers: int | None = None,
    stop_after_first_step: bool = False,
) -> AbstractContextManager[ActivationCapture]:
    """Copy the inputs and outputs of each layer's first call in the ``with`` block.

    ``model`` is a module, or a pipeline that holds some. ``include`` and ``exclude`` select layers,
    with all that is under them, by name or shell-style pattern.
    """
    if max_layers is not None and (type(max_layers) is not int or max_layers < 0):
        raise ValueError(f"max_layers must be a whole number, 0 or more, not {max_layers!r}.")
    refuse_in_simulation("capture_activations")
    if not (models := _models_in(model)):
        raise TypeError(
            f"this {type(model).__name__} is not an nn.Module, and holds none. Pass the model."
        )
    seen: set[nn.Module] = set()  # A shared layer keeps its first name.
    layers = dict(pair for name in models for pair in models[name].named_modules(seen, name))
    excluded = parse_patterns(exclude, "exclude")
    chosen = {n for n in select_layers(layers, include, "include") if not matches(n, excluded)}
    first_step = FirstStep(max(models.values(), key=_size)) if stop_after_first_step else None
    return _capture(LayerCopier(layers, chosen, max_layers, first_step))


def _models_in(holder: object) -> dict[str, nn.Module]:
    """The modules in a pipeline, named by the shortest path of attributes and keys to each."""
    found: dict[str, nn.Module] = {}
    level, seen = {"": holder}, {id(holder): holder}
    for _ in range(_DEEPEST + 1):
        found |= {name: value for name, value in level.items() if isinstance(value, nn.Module)}
        outer, level = level, {}
        for name, value in outer.items():
            for key, part in contents(value, opens=lambda value: True) or ():
                if id(part) not in seen and not isinstance(part, str | int | float):
                    seen[id(part)] = level[f"{name}.{key}" if name else str(key)] = part
    return found


def _size(model: nn.Module) -> int:
    initialized = (p for p in model.parameters() if not isinstance(p, nn.UninitializedParameter))
    return sum(parameter.numel() for parameter in initialized)


@single_use
def _capture(copier: LayerCopier) -> Iterator[ActivationCapture]:
    capture, tracer = pending(ActivationCapture), Tracer(copier.handlers_for)
    tracer.start(lambda frame: None)
    try:
        yield capture
    finally:
        found = [] if tracer.stop() else [notes.TRACER_REPLACED]
        if not copier.is_full and (missed := copier.uncalled_leaves()):
            found.append(notes.LAYERS_NOT_CALLED.format(count=len(missed), example=missed[0]))
        complete(capture, ActivationCapture(copier.tensors, copier.settings, tuple(found)))
    tracer.raise_if_failed()
