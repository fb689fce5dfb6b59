"""Puts our kernels in front of torch's CUDA kernels."""

from collections.abc import Callable, Iterable
from functools import partial

from pytest_torchmem.events import SourceLine
from pytest_torchmem.torch_compat.cuda_kernels import (
    has_compiled_kernel,
    override_kernels,
    returns_a_view,
)
from pytest_torchmem.torch_compat.dispatcher import registered_for
from pytest_torchmem.virtual_gpu.values import (
    collectives,
    dynamic_shapes,
    foreign_kernels,
    other_layouts,
    transfers,
)
from pytest_torchmem.virtual_gpu.values.device_bytes import DeviceBytes
from pytest_torchmem.virtual_gpu.values.kernels import (
    KernelHandler,
    ValueKernel,
    VirtualValues,
    compute,
    compute_for_each,
)

# By overload, or for all overloads. None leaves the operator alone.
_HANDLERS: dict[str, KernelHandler | None] = {
    "empty": transfers.allocate,
    "empty_strided": transfers.allocate,
    "resize_": transfers.resize,
    "copy_": transfers.copy,
    "_local_scalar_dense": transfers.item,
    "equal": transfers.predicate,
    "_nested_tensor_from_mask_left_aligned": transfers.predicate,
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
    **dict.fromkeys(("set_", "is_set_to", "record_stream", "_efficientzerotensor")),
    **dict.fromkeys(("_fused_sdp_choice", "_use_cudnn_ctc_loss", "_cudnn_rnn_flatten_weight")),
}
_FOR_EACH = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
# Their one kernel for all devices launches CUDA kernels itself.
_COMPOSITES = ("aten::copy_", "aten::mode.values", "aten::conj_physical_")


def install(limit: int, on_made_up_read: Callable[[SourceLine | None], None]) -> VirtualValues:
    """From now on, and on every thread, CUDA tensors of up to ``limit`` bytes hold true values.

    ``on_made_up_read`` gets the innermost line of user code whenever any other value is read.
    """
    values = VirtualValues(DeviceBytes(limit), on_made_up_read)
    override_dense = partial(_override, values, "CUDA", _handler_of)
    override_dense([*registered_for("CUDA"), *_COMPOSITES])
    for key in other_layouts.KEYS:
        _override(values, key, other_layouts.handler_of, registered_for(key))
    foreign_kernels.watch(values, override_dense)
    return values


def answer_cpu_collectives(values: VirtualValues) -> None:
    """For the gloo groups of a process that plays one rank."""
    _override(values, "CPU", collectives.cpu_handler_of, registered_for("CPU"))


def _handler_of(name: str) -> KernelHandler | None:
    namespace, _, overload = name.partition("::")
    if namespace == "c10d":
        return collectives.handler_of(overload)
    if namespace != "aten":
        # A kernel in Python is made of operators and launches that we see.
        return dynamic_shapes.extension if has_compiled_kernel(name) else None
    if overload.startswith(_FOR_EACH):
        return compute_for_each
    return _HANDLERS.get(overload, _HANDLERS.get(overload.partition(".")[0], compute))


def _override(
    values: VirtualValues,
    key: str,
    handler_of: Callable[[str], KernelHandler | None],
    names: Iterable[str],
) -> None:
    kernels = {
        name: ValueKernel(values, name, key, handler)
        for name in names
        if (handler := handler_of(name)) and not returns_a_view(name)
    }
    override_kernels(key, kernels)
