"""The methods that move or read a tensor, made to work on a fake one."""

import copy
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from pytest_torchmem.recording.tracing.frames import running_line
from pytest_torchmem.recording.tracking.storages import PLAIN_TYPES
from pytest_torchmem.simulation.fake import call_stack
from pytest_torchmem.simulation.fake.dispatch_mode import HOST
from pytest_torchmem.simulation.patches.patcher import Patcher
from pytest_torchmem.simulation.simulation_mode import SimulationMode
from pytest_torchmem.simulation.values.unknown_scalar import (
    MADE_UP_NUMBER,
    UnknownScalar,
    needs_data,
)
from pytest_torchmem.source_files import is_installed
from pytest_torchmem.text.tables import made_up_value
from pytest_torchmem.torch_compat import patch_targets
from pytest_torchmem.torch_compat.modes import (
    FakeTensor,
    guard_data_pointers,
    without_dispatch_modes,
)
from pytest_torchmem.torch_compat.tensors import swap, tolist

_Method = Callable[..., Any]
OF_FAKES = torch.device("cpu")
"""Every fake tensor's ``device``. Its identity tells ``x.to(y.device)`` from a move to the host."""
_NO_LAZY_LAYERS = "lazy layers cannot be simulated. Use nn.Linear for nn.LazyLinear, and so on."


class TensorMethods:
    """Each method here wraps the ``Tensor`` method of that name, and gets the original first."""

    def __init__(self, mode: SimulationMode) -> None:
        self._mode, self._router = mode, mode.router

    def install(self, patcher: Patcher) -> None:
        wrappers: dict[str, _Method] = {
            "to": self._to,
            "cpu": self._cpu,
            "pin_memory": lambda original, tensor, *device: tensor,
            "record_stream": lambda original, tensor, stream: None,
            "item": self._item,
            "tolist": self._tolist,
            "numpy": self._numpy,
            "__float__": self._float,
            "__format__": self._format,
            "__dlpack__": self._dlpack,
        }
        for name, wrapper in wrappers.items():
            patcher.wrap(Tensor, name, wrapper)
        patcher.replace(Tensor, "cuda", _cuda)
        guard_data_pointers(self._mode.fakes.mode)
        # Python code mostly asks for addresses to compare them, or to check their alignment.
        patcher.replace(FakeTensor, "data_ptr", lambda t: t.storage_offset() * t.element_size())
        patcher.wrap(torch.UntypedStorage, "data_ptr", _address)
        patcher.enter_context(
            patch.object(FakeTensor, "device", _marking(vars(FakeTensor)["device"]))
        )
        patcher.wrap(FakeTensor, "tolist", self._tolist)
        patcher.wrap(FakeTensor, "__deepcopy__", self._deepcopy)
        patcher.wrap(*patch_targets.PARSE_TO, self._parse_to)
        patcher.wrap(nn.Parameter, "__new__", _new_parameter)
        for lazy in (nn.UninitializedParameter, nn.UninitializedBuffer):
            patcher.refuse(lazy, "__new__", _NO_LAZY_LAYERS)
        patcher.wrap(torch.utils, "swap_tensors", _swap)
        patcher.wrap(torch.UntypedStorage, "resize_", self._resize)

    # Moving

    def _to(self, original: _Method, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and (isinstance(args[0], str | torch.device) or type(args[0]) is int):
            kwargs = dict(zip(("device", "dtype", "non_blocking", "copy"), args)) | kwargs  # noqa: B905
            args = ()
        named = args[0].device if args and isinstance(args[0], Tensor) else kwargs.get("device")
        if named is None:
            return original(tensor, *args, **kwargs)
        names_cuda = (device := as_device(named)).type == "cuda"
        if not (names_cuda or (named is OF_FAKES and self._router.gpu.is_cuda)):
            if named == "cpu" or (device == HOST and self._leaves_the_gpu(tensor)):
                self._note_offloading(tensor)
            return original(tensor, *args, **kwargs)
        self._router.check_device_index(device)
        tensor, placement = self._mode.to_fake(tensor), self._mode.placement
        kwargs |= {} if args else {"device": HOST}
        on_host = any(held.device == "cpu" for held in self._mode.storages.storages_of([tensor]))
        if on_host or (names_cuda and placement.is_part_of_unplaced(tensor)):
            kwargs["copy"] = True
        moved = original(tensor, *args, **kwargs)
        placement.move(moved, names_cuda=names_cuda)
        return moved

    def _leaves_the_gpu(self, tensor: Tensor) -> bool:
        """A library that sees no GPU passes ``torch.device("cpu")`` to mean where it computes."""
        caller = call_stack.caller(skipping=("torch.",)).f_code.co_filename
        return self._mode.placement.is_on_gpu(tensor) and not is_installed(caller)

    def _parse_to(self, original: _Method, *args: Any, **kwargs: Any) -> Any:
        """For ``Module.to``."""
        named = args[0] if args else kwargs.get("device")
        if type(named) is str and named == "cpu":
            self._router.note_offloading()
        elif type(named) is int:
            kwargs.pop("device", None)
            args = as_device(named), *args[1:]
        device, *rest = original(*args, **kwargs)
        named = named.device if isinstance(named, Tensor) else named
        return OF_FAKES if named is OF_FAKES else device, *rest

    def _cpu(self, original: _Method, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._note_offloading(tensor)
        return original(tensor, *args, **kwargs)

    def _note_offloading(self, tensor: Tensor) -> None:
        if tensor.numel() > 1 and not _is_real(tensor):
            self._router.note_offloading()

    def _resize(self, original: _Method, storage: torch.UntypedStorage, size: int) -> Any:
        result = original(storage, size)
        if storage in self._mode.storages.allocated:
            self._mode.storages.update(storage, allocating=True)
            self._router.flush("resizing a storage")
        return result

    def _deepcopy(self, original: _Method, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        """The usual way would copy the fake mode too, and allocate with no operator."""
        if not tensor.is_leaf:
            original(tensor, memo)  # Raises.
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
        # As in torch: the whole storage, and only once for all the tensors that share it.
        storage, size = tensor.untyped_storage(), tensor.element_size()
        copies = memo.setdefault(id(self), {})
        if storage not in copies:
            copies[storage] = tensor.detach().as_strided([storage.nbytes() // size], [1], 0).clone()
        whole: Tensor = copies[storage].view(tensor.dtype)
        copied = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
        copied.grad = copy.deepcopy(tensor.grad, memo)
        return copied.requires_grad_(tensor.requires_grad)

    # Reading

    def _read(self, tensor: Tensor, read: Callable[[Tensor], Any]) -> Any:
        with without_dispatch_modes():
            return read(tensor if _is_real(tensor) else self._mode.values.of(tensor).clone())

    def _is_known(self, tensor: Tensor) -> bool:
        if _is_real(tensor):
            return True
        return isinstance(tensor, FakeTensor) and self._mode.values.is_known(tensor)

    def _item(self, original: _Method, tensor: Tensor) -> Any:
        if self._is_known(tensor) or tensor.numel() != 1 or tensor.dtype is torch.bool:
            return original(tensor)
        return (
            UnknownScalar(MADE_UP_NUMBER)
            if (answer := call_stack.answer_if_irrelevant()) is None
            else int(answer)
        )

    def _tolist(self, original: _Method, tensor: Tensor) -> Any:
        if self._is_known(tensor):
            return self._read(tensor, tolist)
        return _nested_lists(tensor.shape, UnknownScalar(MADE_UP_NUMBER))

    def _numpy(self, original: _Method, tensor: Tensor, **kwargs: Any) -> Any:
        if self._is_known(tensor):
            return self._read(tensor, lambda real: original(real, **kwargs))
        if tensor.numel() > 1 or not tensor.is_floating_point():
            raise needs_data("this array")
        self._router.emit(made_up_value(running_line()))
        with without_dispatch_modes():
            return torch.full(tensor.shape, MADE_UP_NUMBER, device="cpu").numpy()

    def _dlpack(self, original: _Method, tensor: Tensor, **kwargs: Any) -> Any:
        if not self._is_known(tensor):
            raise needs_data("this array")
        return self._read(tensor, lambda real: original(real, **kwargs))

    def _float(self, original: _Method, tensor: Tensor) -> float:
        if isinstance(value := tensor.item(), UnknownScalar):
            # Python demands a plain float here, and that cannot raise when it is compared.
            self._router.emit(made_up_value(running_line()))
            return MADE_UP_NUMBER
        return float(value)

    def _format(self, original: _Method, tensor: Tensor, specification: str) -> Any:
        if tensor.dim() or not specification:
            return original(tensor, specification)
        return format(tensor.item(), specification)


def _marking(device: Any) -> property:
    def marked(tensor: Tensor) -> Any:
        return OF_FAKES if (found := device.fget(tensor)) == OF_FAKES else found

    return property(marked, device.fset)


def _address(original: _Method, storage: torch.UntypedStorage) -> Any:
    return 0 if storage.device.type == "meta" else original(storage)


def _cuda(tensor: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    layout = kwargs.get("memory_format", torch.preserve_format)
    return tensor.to(device or "cuda", memory_format=layout)


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES


def as_device(named: Any) -> torch.device:
    """A bare number is a GPU's index, which torch would refuse on a machine without one."""
    return torch.device("cuda", named) if type(named) is int else torch.device(named)


def _new_parameter(
    original: _Method, kind: type, data: Tensor | None = None, *args: Any, **kwargs: Any
) -> Any:
    """Weights that were loaded from a file lose their data."""
    if data is not None and _is_real(data):
        device = "meta" if data.is_meta else "cpu"
        data = torch.empty_strided(data.shape, data.stride(), dtype=data.dtype, device=device)
    return original(kind, data, *args, **kwargs)


def _swap(original: _Method, first: Tensor, second: Tensor) -> None:
    both_fake = type(first) is type(second) is FakeTensor
    (swap if both_fake else original)(first, second)


def _nested_lists(shape: Sequence[int], value: object) -> Any:
    if len(shape) < 2:
        return [value] * shape[0] if shape else value
    return [_nested_lists(shape[1:], value) for _ in range(shape[0])]
