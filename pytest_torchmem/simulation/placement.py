"""Finds large tensors that a real run may keep on the host, although we count them on the GPU.

To torch every fake tensor is on the CPU, so a factory's ``device=x.device`` looks like no device at
all. A tensor is therefore judged by what later becomes of it.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from pytest_torchmem.events import SourceLine
from pytest_torchmem.notes import MAYBE_ON_HOST, Note
from pytest_torchmem.recording.tracing.frames import running_line
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.fake.call_stack import place_of
from pytest_torchmem.simulation.fake.dispatch_mode import OperatorCall
from pytest_torchmem.text.units import BYTES
from pytest_torchmem.torch_compat.modes import FakeTensor, device_of

_LARGE = 2**20
_ACROSS_DEVICES = {"aten::copy_", "aten::_foreach_copy_"}


@dataclass(eq=False, slots=True)
class _Group:
    """Tensors that are on one device, because an operator took or made them together."""

    merged_into: "_Group | None" = None

    def root(self) -> "_Group":
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        if group is not self:
            self.merged_into = group
        return group


@dataclass(slots=True)
class _Suspect:
    """A large storage that is not known to be on the GPU."""

    size: int
    line: SourceLine | None
    group: _Group


class Placement:
    """Knows which storages are surely on the GPU."""

    def __init__(self) -> None:
        self._gpu = _Group()
        self._groups = weakref.WeakKeyDictionary[torch.UntypedStorage, _Group]()
        self._suspects: dict[weakref.ref[torch.UntypedStorage], _Suspect] = {}
        """Those that were freed stay, as they may have raised the peak."""
        self._names_cuda = False
        """Code that never does is taken to run wholly on the GPU."""

    def follow(self, call: OperatorCall, result: Any, device: torch.device | None) -> None:
        """``device`` is the one that the call named."""
        if call.name in _ACROSS_DEVICES:
            return
        # Kernels on a GPU take a lone number from the host.
        inputs = _storages(tensor for tensor in call.tensors if tensor.dim())
        groups = {self._groups[one].root() for one in inputs if one in self._groups}
        if device is not None and device.type == "cuda":
            self._names_cuda, groups = True, {self._gpu}
        group = self._gpu if self._gpu in groups else next(iter(groups), None) or _Group()
        for other in groups - {group}:
            other.merged_into = group
        for storage in _storages(tensors_in(result)):
            if storage not in self._groups:
                self._groups[storage] = group
                if group is not self._gpu and (size := storage.nbytes()) >= _LARGE:
                    self._suspects[weakref.ref(storage)] = _Suspect(size, running_line(), group)

    def move(self, tensor: torch.Tensor, *, names_cuda: bool) -> None:
        """It is on the GPU now. What it was made from need not be."""
        self._names_cuda |= names_cuda
        for storage in _storages([tensor] if self._names_cuda else []):
            self._groups[storage] = self._gpu
            self._suspects.pop(weakref.ref(storage), None)

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        groups = (self._groups.get(storage) for storage in _storages([tensor]))
        return any(group and group.root() is self._gpu for group in groups)

    def is_part_of_unplaced(self, tensor: torch.Tensor) -> bool:
        """Such as a batch that is sliced from a dataset."""
        is_part = any(tensor.nbytes < storage.nbytes() for storage in _storages([tensor]))
        return is_part and not self.is_on_gpu(tensor) and not isinstance(tensor, torch.nn.Parameter)

    def forget_freed(self) -> None:
        self._suspects = {key: one for key, one in self._suspects.items() if key() is not None}

    def notes(self) -> list[Note]:
        """For the largest that has not reached the GPU."""
        left = [one for one in self._suspects.values() if one.group.root() is not self._gpu]
        if not (self._names_cuda and left):
            return []
        found = max(left, key=lambda one: one.size)
        line, size = place_of(found.line), BYTES.format(found.size)
        return [MAYBE_ON_HOST.format(line=line, size=size)]


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return [
        tensor.untyped_storage()
        for tensor in tensors
        if type(tensor) is FakeTensor
        and tensor.layout is torch.strided
        and device_of(tensor).type != "meta"
    ]
