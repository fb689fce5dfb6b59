"""Tries each kind of advice on a step, and keeps what is worth following."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_torchmem import notes
from pytest_torchmem.analysis.advice.checkpoint import checkpoint_advice
from pytest_torchmem.analysis.advice.fused_attention import attention_advice
from pytest_torchmem.analysis.advice.kept_events import RecordedStep
from pytest_torchmem.analysis.advice.lifetime_reader import LifetimeReader
from pytest_torchmem.analysis.advice.lifetimes import StepLifetimes
from pytest_torchmem.analysis.advice.no_grad import no_grad_advice
from pytest_torchmem.analysis.advice.optimizer_temporaries import optimizer_advice
from pytest_torchmem.analysis.advice.release import release_advice
from pytest_torchmem.analysis.advice.replay import Replay
from pytest_torchmem.analysis.advice.stale_gradients import stale_gradient_advice
from pytest_torchmem.analysis.advice.variables import Variables
from pytest_torchmem.events import LayerSeen
from pytest_torchmem.gpus import GPUS, Gpu
from pytest_torchmem.measurement import Advice
from pytest_torchmem.text.tables import printable

_LEAST_SHARE, _LEAST_BYTES = 0.02, 4096


def all_advice(
    recorded: RecordedStep,
    device: str,
    names: Mapping[int, str],
    layers: Mapping[int, LayerSeen],
    found_notes: Sequence[notes.Note],
) -> tuple[Advice, ...]:
    """Largest first."""
    step = StepLifetimes(device, names, layers)
    LifetimeReader(step).read(recorded)
    replay = Replay(step)
    found = [*stale_gradient_advice(step, replay), *optimizer_advice(step, replay)]
    if step.knows_reads:
        variables = Variables(step)
        found += release_advice(step, replay, variables)
        found += no_grad_advice(step, replay, variables)
        found += attention_advice(step, replay, _known_gpu(device, found_notes))
        found += checkpoint_advice(step, replay, variables)
    least = max(_LEAST_SHARE * replay.peak, _LEAST_BYTES)
    worthwhile = [replace(one, text=printable(one.text)) for one in found if one.saves >= least]
    # Of equal savings, those that cost nothing stay first.
    return tuple(sorted(worthwhile, key=lambda one: -one.saves))


def _known_gpu(device: str, found_notes: Sequence[notes.Note]) -> Gpu | None:
    """The one that is simulated or virtual."""
    for name, gpu in GPUS.items():
        if device == f"simulated:{name}" or notes.VIRTUAL_GPU.format(gpu=name) in found_notes:
            return gpu
    return None
