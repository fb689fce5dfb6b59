"""The revisions of our way of measuring, and what each one corrected.

A release that changes a figure of unchanged code adds its corrections here, under the next number.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from pytest_torchmem.figures import FLOP_PARTS, IN_BASELINES

REVISION_KEY = "torchmem revision"
"""Its key in an entry's environment. Entries of revision 1 do not have it."""

_FLOPS = ("flops", *FLOP_PARTS)
_HELD = ("peak", "activations", "retained", "leak", "reserved")


class Correction(NamedTuple):
    """A change of ours that moves figures of unchanged code."""

    revision: int
    text: str
    figures: Collection[str]
    """Those that it may have moved."""
    device: str = ""
    """How the names of the devices that it concerns begin."""
    needs: str = "peak"
    """A figure that only the measurements that it concerns have."""


CORRECTIONS = (
    Correction(2, "measure_steps gates the highest steady step", IN_BASELINES, needs="leak"),
    Correction(
        2,
        "weights count when they are reached through torch.compile, a module's attributes "
        "or frozen TorchScript",
        ("weights", "buffers", "gradients", "optimizer", *_HELD),
    ),
    Correction(2, "a convolution is one kernel, whatever it calls", ("peak",), "cpu"),
    Correction(2, "the copies inside a batched matrix product are workspace", ("peak",)),
    Correction(2, "a lazy import no longer inflates the first test", _HELD),
    Correction(2, "formulas from torch's register_flop_formula are used", _FLOPS),
    Correction(2, "frozen TorchScript's convolutions count", _FLOPS),
    Correction(2, "simulate follows CUDA in many more operators", IN_BASELINES, "simulated:"),
)
REVISION = max(correction.revision for correction in CORRECTIONS)


def revision_in(environment: Mapping[str, str]) -> int:
    text = environment.get(REVISION_KEY, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else 1


def corrections_since(
    revision: int, device: str, figures: Collection[str], moved: Collection[str]
) -> list[str]:
    """Those that may explain why, of a measurement's ``figures``, some have ``moved``."""
    return [
        one.text
        for one in CORRECTIONS
        if one.revision > revision and device.startswith(one.device) and one.needs in figures
        if any(figure in one.figures for figure in moved)
    ]
