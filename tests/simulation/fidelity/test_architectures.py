"""A simulation gives the virtual GPU's peak for real architectures."""

import gc

import pytest
import torch

from pytest_torchmem import measure
from tests.simulation.fidelity.comparison import TOLERANCE, same_gpu, take_cublas_workspaces

pytest.importorskip("diffusers")
from tests.simulation.fidelity.architectures import ARCHITECTURES, PRECISIONS, training_peaks

pytestmark = pytest.mark.cuda(virtual=True)

SLOW = {
    *("diffusion U-Net", "MobileNetV3", "SegFormer", "Swin", "ConvNeXt", "DINOv2", "Whisper"),
    *("Gemma 2", "Qwen3-MoE", "DeBERTa-v2", "ModernBERT"),
}
# An ordinary run takes the precisions in turn.
CASES = [
    pytest.param(
        name, precision, marks=[pytest.mark.sweep] * bool(name in SLOW or (row + column) % 3)
    )
    for row, name in enumerate(ARCHITECTURES)
    for column, precision in enumerate(PRECISIONS)
]


def peaks_of(name, precision):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    return [peak - before for peak in training_peaks(name, precision)]


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_a_training_step_has_the_same_peaks(name, precision):
    take_cublas_workspaces()
    virtual = peaks_of(name, precision)
    with same_gpu():
        take_cublas_workspaces()
        with measure() as step:
            simulated = peaks_of(name, precision)
    assert simulated == pytest.approx(virtual, rel=TOLERANCE)
    assert [note for note in step.notes if note.code == "unchecked-operator"] == []
