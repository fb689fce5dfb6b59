"""Large tensors on the host cost neither memory nor time until something reads them.

Weights are on their way to a GPU that holds no large values, so mostly nothing does. A large
tensor that is allocated, drawn or loaded gets untouched pages and a *history* of the work that
would fill them. Casts, copies and elementwise operators add to the history, and any other use
replays it first.
"""

from collections.abc import Callable
from functools import partial

from pytest_torchmem.events import SourceLine
from pytest_torchmem.programs.host_weights import (
    builtin_functions,
    direct_access,
    initializers,
    loading,
    saving,
    transfers,
)
from pytest_torchmem.programs.host_weights.factories import Factories
from pytest_torchmem.programs.host_weights.registration import register_kernels
from pytest_torchmem.programs.host_weights.storages import DeferredStorages
from pytest_torchmem.recording.tracing.frames import running_line
from pytest_torchmem.torch_compat import host_tensors
from pytest_torchmem.torch_compat.cuda_kernels import override_kernels


def install(limit: int, on_made_up_read: Callable[[SourceLine | None], None]) -> Callable[[], None]:
    """From now on, and on every thread, for tensors of more than ``limit`` bytes.

    Call it right after the virtual GPU has set torch up. ``on_made_up_read`` gets the innermost
    line of user code whenever zeros are read in place of true values. A read through
    ``data_ptr()`` only shows when its tensor is next used or freed, or when the result is called.
    """

    host_tensors.check_layout()
    storages = DeferredStorages(limit, lambda: on_made_up_read(running_line()))
    storages.before_first = partial(register_kernels, storages)
    builtin_functions.intercept(
        Factories(storages).interceptors() | direct_access.interceptors(storages)
    )
    override_kernels("CUDA", {transfers.COPY: transfers.CopyFromGpu(storages)})
    for part in (direct_access, initializers, loading, saving):
        part.install(storages)
    return storages.check_all
