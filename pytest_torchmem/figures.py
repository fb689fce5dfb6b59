"""Every figure, declared once. Budgets, baselines, tolerances and reports all follow from here.

docs/contributing.md shows how to add one.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, Literal

from pytest_torchmem.errors import SettingError
from pytest_torchmem.events import LayerSetting
from pytest_torchmem.text.suggestions import suggest
from pytest_torchmem.text.units import BYTES, FLOPS, Unit


@dataclass(frozen=True)
class FigureSpec:
    """How the rest of the package treats one figure."""

    unit: Unit = BYTES
    in_baselines: bool | Literal["if predicted"] = True
    """Only a figure that is the same on every machine may be in baselines."""
    part_of: str | None = None
    """The figure that is the sum of this one and others."""
    explained_by: str | None = None
    """For a figure without layers and lines: the one whose layers and lines a failure shows."""
    varies: bool = False
    """It differs between runs of the same code, so reports show it only if it has a budget."""
    if_absent: str = ""
    """Tells the user why a measurement may not have it."""


_NEEDS_FLOPS = "flops=False switches it off."
_NEEDS_PASS = "It needs a backward pass or a module call."
_NEEDS_COLLECTIVE = "It needs a collective of torch.distributed."
_NEEDS_CUDA = "It needs a CUDA device, real or simulated."
_NEEDS_REAL_RUN = "Only a block that really runs has it."
_NEEDS_DRIVER = "It needs an NVIDIA driver, and a block that really runs."


@dataclass(frozen=True, repr=False)
class Figures:
    """The figures of a `Measurement`, in the order in which they are printed."""

    weights: Annotated[int, FigureSpec(part_of="total")]
    buffers: Annotated[int, FigureSpec(part_of="total")]
    gradients: Annotated[int, FigureSpec(part_of="total")]
    optimizer: Annotated[int | None, FigureSpec(part_of="total")]
    activations: Annotated[int | None, FigureSpec(part_of="total", if_absent=_NEEDS_PASS)]
    total: Annotated[int, FigureSpec(in_baselines=False)]
    peak: Annotated[int, FigureSpec()]
    workspace: Annotated[int | None, FigureSpec(in_baselines=False)]
    retained: Annotated[int, FigureSpec()]
    leak: Annotated[int | None, FigureSpec(if_absent="Only measure_steps gives it.")]
    flops: Annotated[int | None, FigureSpec(FLOPS, if_absent=_NEEDS_FLOPS)]
    flops_forward: Annotated[int | None, FigureSpec(FLOPS, part_of="flops", if_absent=_NEEDS_FLOPS)]
    flops_backward: Annotated[
        int | None, FigureSpec(FLOPS, part_of="flops", if_absent=_NEEDS_FLOPS)
    ]
    flops_optimizer: Annotated[
        int | None, FigureSpec(FLOPS, part_of="flops", if_absent=_NEEDS_FLOPS)
    ]
    communication: Annotated[int | None, FigureSpec(if_absent=_NEEDS_COLLECTIVE)]
    # On a real GPU, it depends on what ran before.
    reserved: Annotated[
        int | None,
        FigureSpec(in_baselines="if predicted", explained_by="peak", if_absent=_NEEDS_CUDA),
    ]
    rss: Annotated[
        int | None, FigureSpec(in_baselines=False, varies=True, if_absent=_NEEDS_REAL_RUN)
    ]
    gpu_process: Annotated[
        int | None, FigureSpec(in_baselines=False, varies=True, if_absent=_NEEDS_DRIVER)
    ]
    # New figures go below, with a default of None, so that old calls of the constructor still work.
    _: KW_ONLY


@dataclass(frozen=True)
class Layer:
    """One module's part of each figure that is known by layer, its children included."""

    class_name: str
    settings: Mapping[str, LayerSetting]
    calls: int
    weights: int
    buffers: int
    gradients: int
    optimizer: int | None
    activations: int | None
    peak: int
    retained: int
    leak: int | None
    flops: int | None
    flops_forward: int | None
    flops_backward: int | None
    flops_optimizer: int | None


_ANNOTATIONS: dict[str, Any] = {field.name: field.type for field in fields(Figures)}
FIGURES: dict[str, FigureSpec] = {name: hint.__metadata__[0] for name, hint in _ANNOTATIONS.items()}
PER_LAYER = tuple(field.name for field in fields(Layer) if field.name in FIGURES)
IN_BASELINES = tuple(name for name, figure in FIGURES.items() if figure.in_baselines)


def parts_of(whole: str) -> tuple[str, ...]:
    return tuple(name for name, figure in FIGURES.items() if figure.part_of == whole)


FLOP_PARTS = parts_of("flops")


def unit_of(figure: str) -> Unit:
    return FIGURES[figure].unit


def parse_figure(text: object) -> str:
    figure = str(text).strip().casefold()
    if figure not in FIGURES:
        raise SettingError(f"there is no figure named {text!r}. {suggest(figure, FIGURES)}")
    return figure
