"""What the kernels of a program tell us, as each of them returns."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_torchmem.gpus import Gpu, cublas_workspace
from pytest_torchmem.programs.inside.device import ProgramCuda
from pytest_torchmem.programs.inside.recorder import ProgramRecorder
from pytest_torchmem.recording.devices.cuda_allocator import PRODUCT
from pytest_torchmem.recording.tracing.frames import running_line
from pytest_torchmem.torch_compat import whole_program
from pytest_torchmem.torch_compat.autograd import in_backward
from pytest_torchmem.virtual_gpu.values.device_bytes import storage_address
from pytest_torchmem.virtual_gpu.values.operators import CudaOperator, tensors_in

_AMPERE, _ADA = (8, 0), (8, 9)


class KernelWatch:
    """Wakes the recorder, and notes what the recorder cannot see."""

    def __init__(
        self,
        gpu: Gpu,
        device: ProgramCuda,
        recorder: ProgramRecorder,
        on_first_kernel: Callable[[], None],
    ) -> None:
        self._gpu, self._device, self._recorder = gpu, device, recorder
        self._on_first_kernel = on_first_kernel
        self._operators: set[str] = set()
        self._dtypes: set[torch.dtype] = set()
        self._backward_streams: set[tuple[int, int]] = set()

    def after_kernel(self, operator: CudaOperator, result: Any) -> None:
        if not self._operators:
            self._on_first_kernel()
        self._operators.add(operator.name)
        if type(result) is torch.Tensor:
            self._dtypes.add(result.dtype)
        if not self._recorder.sees_allocations:
            name = f"{operator.namespace}::{operator.name.rpartition('::')[2]}"
            for tensor in tensors_in([result]):
                address, origins = storage_address(tensor), self._device.origins
                if not (operator.schema.written and address in origins):
                    origins[address] = name, running_line()
        elif in_backward() and PRODUCT.fullmatch(f"aten::{operator.name}"):
            self._add_backward_workspace()
        self._recorder.on_kernel()

    def least_capability(self) -> tuple[int, int]:
        """On an older GPU, the program would fail or take other kernels."""
        needed = (0, 0)
        if any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in self._dtypes):
            needed = _ADA
        elif torch.bfloat16 in self._dtypes or any(
            "flash_attention" in name or "cudnn_attention" in name for name in self._operators
        ):
            needed = _AMPERE
        return min(needed, self._gpu.capability)

    def _add_backward_workspace(self) -> None:
        """Recording keeps backward off autograd's thread, which has a workspace of its own."""
        stream = whole_program.current_stream_handle()
        if (key := (torch.cuda.current_device(), stream)) not in self._backward_streams:
            self._backward_streams.add(key)
            size = whole_program.cublas_workspace_size()
            whole_program.raw_allocate(
                cublas_workspace(self._gpu) if size is None else size, stream
            )
