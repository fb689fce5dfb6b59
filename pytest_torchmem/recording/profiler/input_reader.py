"""Finds the tensors that operators read. The allocator knows nothing of those that are older."""

from collections.abc import Iterator

import torch

from pytest_torchmem.events import COPY_OR_VIEW, Read
from pytest_torchmem.recording.devices.supported import supported_name
from pytest_torchmem.torch_compat import profiler
from pytest_torchmem.torch_compat.dispatcher import reads_its_inputs
from pytest_torchmem.torch_compat.profiler import ProfilerEvent, TensorMetadata


def reads_of(name: str, item: ProfilerEvent) -> list[Read]:
    """Refuses a tensor on a device whose allocator does not report to the profiler."""
    if reads_its_inputs(name) and item.tag == profiler.OPERATOR_TAG:
        return list(_reads(item.extra_fields.inputs))
    if name in COPY_OR_VIEW and item.children and item.tag == profiler.OPERATOR_TAG:
        return [Read(one.device, one.address, 0) for one in _reads(item.extra_fields.inputs[:1])]
    return []


def _reads(values: list[object]) -> Iterator[Read]:
    for value in values:
        if type(value) is list:
            yield from _reads(value)
        elif type(value) is TensorMetadata:
            device, address = supported_name(value.device), value.storage_data_ptr
            if address and value.layout is torch.strided:
                elements = 1
                for size, stride in zip(value.sizes, value.strides, strict=True):
                    elements *= size if stride else min(size, 1)  # An expanded axis adds nothing.
                yield Read(device, address, elements * value.dtype.itemsize)
