"""Puts our kernels in front of torch's CUDA kernels."""

from collections.abc import Callable

from pytest_torchmem.events import SourceLine
from pytest_torchmem.torch_compat.cuda_kernels import override_kernels, returns_a_view
from pytest_torchmem.torch_compat.dispatcher import registered_for
from pytest_torchmem.virtual_gpu.values import dynamic_shapes, transfers
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes
from pytest_torchmem.virtual_gpu.values.kernels import (
    KernelHandler,
    ValueKernel,
    VirtualValues,
    compute,
)

# By overload, or for all overloads. None leaves the operator alone.
_HANDLERS: dict[str, KernelHandler | None] = {
    "empty": transfers.allocate,
    "empty_strided": transfers.allocate,
    "resize_": transfers.resize,
    "copy_": transfers.copy,
    "_local_scalar_dense": transfers.item,
    "_assert_async": transfers.check_assertion,
    "nonzero": dynamic_shapes.nonzero,
    **dict.fromkeys(
        ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
        dynamic_shapes.unique,
    ),
    **{
        f"{name}{out}": transfers.with_scalar_on_device
        for name in ("pow.Scalar", "isin.Scalar_Tensor", "searchsorted.Scalar", "bucketize.Scalar")
        for out in ("", "_out")
    },
    # These touch no values, or only through other operators.
    **dict.fromkeys(("set_", "is_set_to", "record_stream", "equal", "_efficientzerotensor")),
    **dict.fromkeys(("_fused_sdp_choice", "_use_cudnn_ctc_loss")),
}
# Their one kernel for all devices launches CUDA kernels itself.
_COMPOSITES = ("aten::copy_",)


def install(limit: int, on_made_up_read: Callable[[SourceLine | None], None]) -> None:
    """From now on, and on every thread, CUDA tensors of up to ``limit`` bytes hold true values.

    ``on_made_up_read`` gets the innermost line of user code whenever any other value is read.
    """
    values = VirtualValues(DeviceBytes(limit), on_made_up_read)
    kernels = {}
    for name in (*registered_for("CUDA"), *_COMPOSITES):
        if name.startswith("aten::") and not returns_a_view(name):
            overload = name.removeprefix("aten::")
            if handler := _HANDLERS.get(overload, _HANDLERS.get(overload.split(".")[0], compute)):
                kernels[name] = ValueKernel(values, name, "CUDA", handler)
    override_kernels("CUDA", kernels)
