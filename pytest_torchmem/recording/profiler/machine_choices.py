"""The operators whose figures depend on the CPU, because torch picks their kernels by it.

``tests/machines`` sweeps torch's operators and modules, and fails on any that is missing here.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pytest_torchmem import notes
from pytest_torchmem.events import DependsOn, Event
from pytest_torchmem.torch_compat.cpu import onednn_has
from pytest_torchmem.torch_compat.profiler import ProfilerEvent, TensorMetadata

_HALF_PRECISION = (torch.bfloat16, torch.float16)


class _Choice(NamedTuple):
    work: str
    applies: Callable[[Sequence[TensorMetadata]], bool]
    by_threads: bool = False


def _is_channels_last_3d(tensors: Sequence[TensorMetadata]) -> bool:
    return any(len(t.sizes) == 5 and t.sizes[1] > 1 and t.strides[1] == 1 for t in tensors[:2])


# oneDNN keeps this layout and torch's own kernel does not, so what follows copies or does not.
_CONVOLUTION = _Choice("a 3D convolution in channels_last_3d", _is_channels_last_3d, True)
# oneDNN's is one kernel, which saves far more for backward than torch's loop does.
_LSTM = _Choice("an LSTM in half precision", lambda tensors: tensors[0].dtype in _HALF_PRECISION)
CHOICES = {
    "aten::conv3d": _CONVOLUTION,
    "aten::conv_transpose3d": _CONVOLUTION,
    "aten::lstm": _LSTM,
}


def dependence_of(name: str, item: ProfilerEvent) -> list[Event]:
    """For one of `CHOICES`. With no shapes recorded, it cannot tell and gives no note."""
    choice = CHOICES[name]
    tensors = [value for value in item.extra_fields.inputs if type(value) is TensorMetadata]
    if tensors and not (tensors[0].device.type == "cpu" and choice.applies(tensors)):
        return []
    facts = {"instruction set": _instruction_set()}
    if choice.by_threads:
        facts["thread count"] = str(torch.get_num_threads())
    note = notes.MACHINE_DEPENDENT.format(work=choice.work, facts=" and the ".join(facts))
    return [DependsOn(facts), note] if tensors else [DependsOn(facts)]


def _instruction_set() -> str:
    native = [str(dtype).removeprefix("torch.") for dtype in _HALF_PRECISION if onednn_has(dtype)]
    return " + ".join([torch.backends.cpu.get_cpu_capability(), *native])
