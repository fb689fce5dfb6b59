"""The pytest entry point. pytest loads it in every run, so it imports as little as it can."""

import sys
from collections.abc import Generator

import pytest

from pytest_torchmem.multiprocess.ranks import launched_rank
from pytest_torchmem.plugin.fixture import torchmem
from pytest_torchmem.plugin.lazy_loader import LazyLoader, register_markers
from pytest_torchmem.plugin.options import OPTIONS, pytest_addoption, read_options, use_chosen_gpu

__all__ = ["pytest_addoption", "pytest_configure", "pytest_load_initial_conftests", "torchmem"]


# Before conftest.py can import torch, and outside the capturing of output, for a restart's sake.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    use_chosen_gpu(early_config, early_config.known_args_namespace)
    yield


def pytest_configure(config: pytest.Config) -> None:
    use_chosen_gpu(config, config.option)  # If a conftest.py loaded us, the hook above never ran.
    register_markers(config)
    options = config.stash[OPTIONS] = read_options(config)
    loader = LazyLoader(config, options)
    config.pluginmanager.register(loader, "torchmem-loader")
    if options.compare or launched_rank():
        loader.load()
    # Also if the caller of pytest.main, or a parent process, has started it.
    activation = sys.modules.get("pytest_torchmem.virtual_gpu.activation")
    if activation and (settings := activation.active_settings()):
        from pytest_torchmem.plugin.virtual_gpu_tests import VirtualGpuPlugin

        config.pluginmanager.register(VirtualGpuPlugin(options, settings), "torchmem-virtual-gpu")
