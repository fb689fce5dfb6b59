"""Refuses to save fake tensors, before the file that is there has been touched."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pytest_torchmem.errors import MeasurementError
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.torch_compat import patch_targets
from pytest_torchmem.torch_compat.modes import FakeTensor

_NO_DATA = (
    "simulated tensors hold no data, so they cannot be saved. Skip saving inside the simulate "
    "block, or run the script with `torchmem run`, which discards what it saves."
)
# The first three delete or rewrite files of the folder before they come to the weights.
_SAVERS = [
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("diffusers.models.modeling_utils", "ModelMixin.save_pretrained"),
    ("peft.peft_model", "PeftModel.save_pretrained"),
    ("safetensors.torch", "_find_shared_tensors"),
]


def install(patcher: Patcher) -> None:
    patcher.refuse(FakeTensor, "__reduce_ex__", _NO_DATA)
    patcher.wrap(*patch_targets.OPEN_ZIP_CHECKPOINT, _written_once_whole)
    patcher.wrap(*patch_targets.OPEN_PLAIN_CHECKPOINT, _written_once_whole)
    for module, path in _SAVERS:
        patcher.wrap_once_imported(module, path, _unless_fake)


def _unless_fake(original: Callable[..., Any], saved: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = saved.parameters() if isinstance(saved, nn.Module) else tensors_in(saved)
    if any(isinstance(tensor, FakeTensor) for tensor in tensors):
        raise MeasurementError(_NO_DATA)
    return original(saved, *args, **kwargs)


@contextmanager
def _written_once_whole(opener: Callable[..., Any], target: Any, mode: str = "") -> Iterator[Any]:
    """``torch.save`` empties its file first, and only then finds what it cannot pickle."""
    writes_a_path = isinstance(target, str | os.PathLike) and "r" not in mode
    buffer = io.BytesIO()
    with opener(buffer if writes_a_path else target, *filter(None, [mode])) as opened:
        yield opened
    if writes_a_path:
        with open(target, "wb") as file:
            file.write(buffer.getbuffer())
