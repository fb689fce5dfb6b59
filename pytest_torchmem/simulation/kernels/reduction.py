"""Kernels that add things up in several passes, and keep the partial sums in their workspace."""

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_torchmem.gpus import Gpu
from pytest_torchmem.recording.tracking.containers import tensors_in
from pytest_torchmem.simulation.kernels.layouts import CHANNELS_FIRST, copied_into
from pytest_torchmem.simulation.memory.caching_allocator import round_up

_F32 = 4
_CHUNK = 2**16
"""The elements that one block of a ``foreach`` kernel works on."""
_EMBEDDING_USES_ATOMICS = torch.__version__ >= "2.11"
# As in ATen/native/cuda/Reduce.cuh.
_THREADS, _WARP, _FEWEST_PER_THREAD, _MOST_PER_THREAD, _MOST_BYTES = 512, 32, 16, 256, 2**31


def divide_up(size: int, parts: int) -> int:
    return -(-size // parts)


def _power_of_two(size: int, most: int) -> int:
    return min(1 << (max(size, 1).bit_length() - 1), most)


def _staging_buffer(gpu: Gpu, inputs: int, outputs: int, vector: int, accumulator: int) -> int:
    """For sums that run across memory, as a bias's gradient does. Several blocks then share each.

    A thread takes ``vector`` neighbouring outputs, in ``accumulator`` bytes each.
    """
    threads = _THREADS // vector
    height = _power_of_two(inputs, threads // _power_of_two(outputs // vector, _WARP))
    width = _power_of_two(outputs // vector, threads // height)
    per_thread, grid = divide_up(inputs, height), divide_up(outputs // vector, width)
    has_2048 = gpu.capability in ((7, 0), (8, 0)) or gpu.capability[0] in (6, 9, 10)
    resident = 2048 if has_2048 else 1024 if gpu.capability == (7, 5) else 1536
    target = gpu.multiprocessors * (resident // (width * height))
    if per_thread < _MOST_PER_THREAD or grid > target:
        return 0
    blocks = min(divide_up(target, grid), divide_up(per_thread, _FEWEST_PER_THREAD))
    blocks = max(blocks, divide_up(per_thread, _MOST_PER_THREAD))
    return accumulator * outputs * blocks * width * vector if blocks > 1 else 0


def column_sums(gpu: Gpu, rows: int, columns: int, dtype: torch.dtype) -> int:
    """The `_staging_buffer` for the sum over the rows of a dense matrix."""
    while rows * columns * dtype.itemsize > _MOST_BYTES and rows > 1:
        rows = divide_up(rows, 2)
    return _staging_buffer(gpu, rows, columns, math.gcd(4, columns), max(dtype.itemsize, _F32))


def _staging(gpu: Gpu, data: Tensor, dims: int | Iterable[int] | None, accumulator: int) -> int:
    dims = [dims] if isinstance(dims, int) else dims or range(data.dim())
    reduced_dims = {dim % max(data.dim(), 1) for dim in dims}
    sizes, strides = list(data.shape), data.stride()
    axes = [dim for dim, size in enumerate(sizes) if size > 1]
    reduced, kept = ([dim for dim in axes if (dim in reduced_dims) is one] for one in (True, False))
    # Sums along memory need a buffer too, but of under a thousandth of their input.
    if not (reduced and kept) or min(strides[d] for d in reduced) < min(strides[d] for d in kept):
        return 0
    # What 32 bits cannot index is reduced in halves.
    while sum(spans := [(sizes[d] - 1) * strides[d] for d in axes]) * data.itemsize > _MOST_BYTES:
        widest = axes[spans.index(max(spans))]
        sizes[widest] = divide_up(sizes[widest], 2)
    inputs, outputs = (math.prod(sizes[dim] for dim in some) for some in (reduced, kept))
    run = 1
    while kept and strides[kept[-1]] == run:
        run *= sizes[kept.pop()]
    vector = math.gcd(4, run, int(data.storage_offset()), *(strides[d] for d in reduced + kept))
    return _staging_buffer(gpu, inputs, outputs, vector, accumulator)


def scratch(gpu: Gpu, call: SimpleNamespace, result: Any) -> list[int]:
    """For sums, products and norms, which add up in at least fp32."""
    size, data = tensors_in(result)[0].element_size(), call.self
    if not data.is_floating_point() and data.element_size() != size:
        data = torch.empty_like(data)  # It is summed from a wider copy, which is dense.
    accumulator = max(size, _F32)
    return [_staging(gpu, data, getattr(call, "dim", None), accumulator)]


def extreme_scratch(gpu: Gpu, call: SimpleNamespace, result: Tensor) -> list[int]:
    return [_staging(gpu, call.self, getattr(call, "dim", None), result.element_size())]


def wide_scratch(gpu: Gpu, call: SimpleNamespace, result: Any) -> list[int]:
    """For a value with its index, or the four numbers from which a variance follows."""
    return [_staging(gpu, call.self, getattr(call, "dim", None), 16)]


def position_scratch(gpu: Gpu, call: SimpleNamespace, result: Tensor) -> list[int]:
    """Without ``dim``, argmax and argmin flatten their input."""
    copies = copied_into(CHANNELS_FIRST, call.self) if call.dim is None else []
    return copies + wide_scratch(gpu, call, result)


def convolution_bias_scratch(gpu: Gpu, call: SimpleNamespace, result: Any) -> list[int]:
    gradient = call.grad_output
    dims = [0, *range(2, gradient.dim())]
    return [_staging(gpu, gradient, dims, _F32)] if call.output_mask[2] else []


def cdist_backward_scratch(gpu: Gpu, call: SimpleNamespace, result: Tensor) -> list[int]:
    """Every pair of rows gets a gradient of its own, and those are summed."""
    others = call.x2.shape[-2]
    return [others * result.nbytes, column_sums(gpu, others, result.numel(), result.dtype)]


def embedding_backward_scratch(gpu: Gpu, call: SimpleNamespace, result: Tensor) -> list[int]:
    """Many indices are sorted, and the gradients of each summed in runs of ten."""
    count, width, by_frequency = call.indices.numel(), result.shape[-1], call.scale_grad_by_freq
    if count <= 3072 and not by_frequency:
        return []
    distinct = min(count, call.num_weights)
    runs = count // 10 + distinct
    bookkeeping = [count] * (3 + by_frequency) + [distinct, distinct, runs]
    sums = runs * width * max(result.element_size(), _F32)
    is_small_table = distinct * divide_up(width, 1024) < 4 * gpu.multiprocessors
    has_atomics = _EMBEDDING_USES_ATOMICS and not torch.are_deterministic_algorithms_enabled()
    if has_atomics and is_small_table and runs > 4 * distinct:
        sums = result.numel() * _F32 if result.element_size() < _F32 else 0
    return [*(length * call.indices.element_size() for length in bookkeeping), sums]


def foreach_norm_workspace(tensors: Sequence[Tensor], *_: Any) -> list[int]:
    """Every tensor gets as many partial sums as the largest needs."""
    chunks = round_up(max(tensor.numel() for tensor in tensors), _CHUNK) // _CHUNK
    return [len(tensors) * chunks * max(tensors[0].element_size(), _F32)]
