"""Leaving a simulation puts torch back as it was."""

import gc
import importlib
import sys
import threading
from contextlib import suppress
from functools import cache

import pytest
import torch
from torch import distributed, nn

from pytest_torchmem import measure, simulate
from pytest_torchmem.torch_compat import patch_targets
from pytest_torchmem.torch_compat.distributed import distributed_parts
from pytest_torchmem.torch_compat.modes import FakeTensor
from tests.support import workloads


def state_of_torch():
    owners = (
        *(torch, torch.cuda, torch.utils, torch.Tensor, torch.UntypedStorage, distributed),
        *(nn.init, nn.Parameter, FakeTensor, torch.serialization, torch._utils),
        *(module for module, _ in patch_targets.optimizers_device_lists()),
    )
    return (
        [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners],
        [list(types) for types in patch_targets.foreach_type_lists()],
        [torch.get_autocast_dtype(device) for device in ("cpu", "cuda")],
        (torch.backends.mha.get_fastpath_enabled(), distributed.is_initialized()),
        (gc.get_threshold(), sys.gettrace(), torch.get_rng_state().tolist()),
    )


def real_figures():
    torch.manual_seed(0)
    step, tracked = workloads.transformer_with_dropout()
    with measure(tracked) as result, torch.autocast("cpu"):
        step()
    return result.peak, result.flops, result.notes, tracked[0].layers[0].linear1.weight.sum().item()


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("fails", [False, True])
def test_torch_is_as_it_was(world_size, fails, capfd):
    distributed_parts()  # Importing adds names to torch.
    figures, state = real_figures(), state_of_torch()
    with suppress(KeyError), simulate("h100", world_size), measure(), torch.autocast("cuda"):
        workloads.transformer_with_dropout()[0]()
        if fails:
            raise KeyError
    assert state_of_torch() == state
    assert real_figures() == figures
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_module_that_is_imported_inside_keeps_nothing_of_it(tmp_path, monkeypatch):
    (tmp_path / "with_constants.py").write_text(
        "import torch\n"
        "from torch.cuda import is_available\n"
        "MEAN, HAS_GPU = torch.tensor([1.0, 2.0]) * 2, is_available()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with simulate():
        module = importlib.import_module("with_constants")
    del sys.modules["with_constants"]
    assert (type(module.MEAN), module.MEAN.sum()) == (torch.Tensor, 6)
    assert module.HAS_GPU == module.is_available() == torch.cuda.is_available()


def test_a_memoized_tensor_without_data_is_dropped():
    mask = cache(lambda size: torch.ones(size))
    with simulate():
        mask(4)
    assert type(mask(4)) is torch.Tensor


def test_another_thread_works_with_real_tensors():
    results = []
    thread = threading.Thread(
        target=lambda: results.append(nn.Dropout(0.5)(torch.ones(64)).tolist())
    )
    with simulate():
        thread.start()
        thread.join()
    assert set(results[0]) == {0, 2}
